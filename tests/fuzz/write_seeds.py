"""Writes a few valid files for each fuzzer to start from, under the folder given."""

import argparse
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

corpus = Path(sys.argv[1])
for name in ("safetensors", "pickle", "npy", "table", "rows", "recipe", "tokenizer", "text"):
    (corpus / name).mkdir(parents=True, exist_ok=True)

tensors = {"a": np.eye(2, dtype="f4"), "b": np.zeros((0, 3), "i8"), "c": np.ones(3, bool)}
save_file(tensors, corpus / "safetensors/seed", {"note": "x"})
np.save(corpus / "npy/plain", np.eye(2))
np.save(corpus / "npy/fortran", np.ones((2, 3), ">i2", order="F"))
shutil.copytree(Path(__file__).parents[2] / "models", corpus / "recipe", dirs_exist_ok=True)

layer, x = torch.nn.Linear(2, 2), torch.ones(2, 3)
checkpoints = [
    {"model": layer.state_dict(), "step": 2**40, "args": argparse.Namespace(rate=0.1, x=x)},
    [x.T[1:], x > 0, x.to(torch.uint16), (1j * x).conj(), layer.weight, torch.nn.Buffer(x)],
    {3: layer, "set": {b"a"}},
]
for number, checkpoint in enumerate(checkpoints):
    for protocol in (2, 5):
        torch.save(checkpoint, file := io.BytesIO(), pickle_protocol=protocol)
        pickle = zipfile.ZipFile(file).read("archive/data.pkl")
        (corpus / f"pickle/{number}-{protocol}").write_bytes(pickle)

tables = [
    "1,0\n0,1",
    'Title\n\nid;x;y\n1;"1,5";-inf\n2;1,234;true',
    "# a\n,0,1\n0,1,2",
    "sep=|\na|1e3",
    "q1 1.5\t2\nq2 3 4",
    '{"q": [[1, "2"], [3, 4]]}',
    "(1,.,.) = \nColumns 1 to 20.01 *\n 1 2\n\nColumns 3 to 3-3\n[ CPUFloatType{1,1,3} ]",
]
for number, table in enumerate(tables):
    (corpus / f"table/{number}").write_text(table)
rows = [
    'Title\n\ntext,label\n"a, ""b""\nc",d\ne,f',
    "sep=;\n;a;b\n1;c;d",
    '{"text": 1, "label": "c", "x": [NaN]}\n{"label": 2, "text": "d"}',
    '[{"text": "a", "label": "b"},\n{"text": "c", "label": {}}]',
    '{"text": {"0": "a", "1": "b"}, "label": {"0": 1.5, "1": true}}',
]
for number, table in enumerate([*rows, 'a\t"b\nc\td', "[1, 2]\n[3, 4]"]):
    (corpus / f"rows/{number}").write_text(table)
for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
    (corpus / f"text/{encoding}").write_bytes("a 猫\r\n😀 é\r".encode(encoding))

steps = [
    {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": r"\p{L}+|\s"}},
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": True, "use_regex": True},
]
tokenizer = {
    "added_tokens": [{"id": 7, "content": "<s>", "lstrip": False}],
    "normalizer": None,
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [7]}},
    },
    "decoder": {"type": "ByteLevel"},
    "model": {
        "type": "BPE",
        "ignore_merges": True,
        "vocab": {"a": 0, "b": 1, "Ġ": 2, "1": 3, "2": 4, "ab": 5, "abab": 6},
        "merges": ["a b", ["ab", "ab"]],
    },
}
(corpus / "tokenizer/seed").write_text(json.dumps(tokenizer))
