// Attention worked out in three lines of tensor arithmetic, and then by the library.
#include <headwise/headwise.h>

#include <cmath>
#include <iostream>

int main() {
  const torch::Tensor x = torch::tensor({{1.0, 0.0}, {0.0, 1.0}, {1.0, 1.0}});  // three tokens

  const torch::Tensor scores =
      x.mm(x.t()) / std::sqrt(x.size(1));            // how well each query fits each key
  const torch::Tensor weights = scores.softmax(-1);  // each row sums to 1
  const torch::Tensor output = weights.mm(x);        // a weighted mean of the values
  std::cout << "weights\n" << weights << "\noutput\n" << output << '\n';

  return headwise::attention(x, x, x).allclose(output) ? 0 : 1;
}
