"""`headwise inspect`, in the terminal and in a headless browser."""

import base64
import json
import math
import re
import shutil

import pytest
from conftest import headwise, refusal
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

PROMPT = "12 匹の猫 😺 sat on </script> mat 5.\n13 匹"


@pytest.fixture(scope="module")
def page(story_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "heads.html"
    headwise("inspect", story_model, "--prompt", PROMPT, "--out", path)
    return path


@pytest.fixture
def browser():
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--window-size=1400,900"):
        options.add_argument(flag)
    options.add_argument("--disable-background-networking")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_the_page_can_be_explored(page, browser):
    browser.get(page.as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    def shading():
        return [span.value_of_css_property("background-color") for span in spans]

    spans = find("#text span")
    assert "".join(span.get_attribute("textContent") for span in spans).replace("↵", "") == PROMPT

    find("#overview button")[1].click()
    first_head = shading()
    find("#overview button")[6].click()
    assert find("#chosen")[0].text == "Layer 1, head 2" and shading() != first_head

    ActionChains(browser).move_to_element(spans[0]).perform()
    assert find("#reading")[0].text == '"1" (0) attends to "1" (0) 1.00'
    assert len(set(shading()[1:])) == 1 and shading()[0] != shading()[1]
    spans[0].send_keys(Keys.ARROW_RIGHT)
    assert find("#reading")[0].text.startswith('"2" (1) attends to')

    for descending in (False, True):
        find("th button")[2].click()
        entropies = [float(cell.text) for cell in find("td:nth-child(3)")]
        assert len(entropies) == 8 and entropies == sorted(entropies, reverse=descending)

    light = find("body")[0].value_of_css_property("background-color"), shading()
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    browser.refresh()
    assert find("body")[0].value_of_css_property("background-color") != light[0]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def texts_of(browser, selector):
    return [
        each.get_attribute("textContent")
        for each in browser.find_elements("css selector", selector)
    ]


def test_the_page_shows_each_part_of_an_encoder_decoder(dates_model, browser, tmp_path):
    headwise("inspect", dates_model, "--prompt", "May 3, 1987", "--out", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert "".join(texts_of(browser, "#down span")) == "1987-05-03◁"
    assert "".join(texts_of(browser, "#across span")) == "▷May·3,·1987"
    assert texts_of(browser, "#parts button") == ["Cross-attention", "Encoder", "Decoder"]
    browser.find_elements("css selector", "#parts button")[2].click()
    assert "".join(texts_of(browser, "#across span")) == "▷1987-05-03"
    assert len(texts_of(browser, "tbody tr")) == 8 and browser.get_log("browser") == []


def test_any_weights_make_a_page_that_a_notebook_shows(browser, tmp_path):
    torch = pytest.importorskip("torch")
    from headwise import attention_page

    weights = torch.tensor([[0.25, 0.75, 0], [0, 0, 1]])
    tokens, keys = ["</script>", "b"], ["x", '"y"', "<i>"]
    page = attention_page([weights.expand(1, 3, 2, 3)] * 2, tokens, key_tokens=keys, title="<b>")
    (tmp_path / "notebook.html").write_text("<meta charset=utf-8>" + page._repr_html_())
    browser.get((tmp_path / "notebook.html").as_uri())
    browser.switch_to.frame(0)
    assert texts_of(browser, "#title") == ["<b>"] and texts_of(browser, "#text span") == tokens
    assert texts_of(browser, "#reading") == ['"b" (1) attends to "<i>" (2) 1.00']
    assert texts_of(browser, "th") == ["Layer", "Head", "Entropy"]
    assert len(texts_of(browser, "#overview button")) == 6 and browser.get_log("browser") == []
    for wrong, words in ((weights, "2 key tokens"), (torch.full((2, 2), 2.0), "in \\[0, 1\\]")):
        with pytest.raises(RuntimeError, match=words):
            attention_page(wrong, tokens)


def test_parts_of_a_character_are_shown_as_that_character(small_llama, tmp_path):
    flags = ["inspect", small_llama, "--prompt", "その動物は"]
    report = json.loads(headwise(*flags, "--json"))
    headwise(*flags, "--out", tmp_path / "page.html")
    data = json.loads(
        re.search(r'application/json">(.*?)</script>', (tmp_path / "page.html").read_text())[1]
    )
    assert len(report["tokens"]) > 7 and data["tokens"] == ["<s>", "そ", "の", "動", "物は"]
    levels = base64.b64decode(data["heads"][0]["levels"] + "==")
    assert sum((level / 255) ** 2 for level in levels[-5:]) == pytest.approx(1, abs=0.02)
    assert "│ 動" in headwise(*flags)


def test_the_table_matches_a_pytorch_model(page, story_model):
    torch = pytest.importorskip("torch")
    import baseline
    from safetensors.torch import load_file

    data = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])
    description = json.loads((story_model / "model.json").read_bytes())
    characters = description["vocabulary"]["characters"]
    tokens = torch.tensor([[characters.index(character) for character in PROMPT]])
    seen = []

    def attend(q, k, v, **options):
        identity = torch.eye(q.shape[2]).expand(1, 4, -1, -1)
        seen.append(torch.nn.functional.scaled_dot_product_attention(q, k, identity, **options))
        return seen[-1] @ v

    twin = baseline.Transformer(
        baseline.options_of(description["recipe"])[0], len(characters), attend
    )
    twin.load_headwise(load_file(story_model / "model.safetensors"))
    twin(tokens)
    weights = seen[1][0, 2]
    places = torch.arange(len(PROMPT))
    loss = twin.loss(tokens[:, :-1], tokens[:, 1:]).item()
    twin.blocks[1].out.weight.data[:, 32:48] = 0
    expected = {
        "entropy": torch.special.entr(weights).sum(1).mean().item(),
        "distance": (weights * (places[:, None] - places).abs()).sum(1).mean().item(),
        "lossChange": twin.loss(tokens[:, :-1], tokens[:, 1:]).item() - loss,
    }
    assert {key: data["heads"][6][key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("causal", ["on", "off"])
def test_a_generated_task_is_drawn_in_the_terminal(causal, tmp_path):
    headwise("train", "reverse", "--out", tmp_path, "--steps", 200, "--set", f"causal={causal}")
    whole = "abcdefghij>" + ("" if causal == "on" else "jihgfedcba")
    for prompt in ([], ["--prompt", whole]):
        output = headwise("inspect", tmp_path, *prompt, "--layer", 1, "--head", 3)
        assert "Layer 1, head 3" in output and output.count("│") == 2 * 20
        assert float(re.search(r"is ([\d.]+)\.", output)[1]) < math.log(16) / 10


def test_a_mistake_is_named(story_model):
    assert "limit for this model is 64" in refusal("inspect", story_model, "--prompt", "1" * 65)
    assert "two tokens" in refusal("inspect", story_model, "--prompt", "1")
    assert "layers 0 to 1" in refusal("inspect", story_model, "--prompt", "12", "--layer", 2)
