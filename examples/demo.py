"""Compiles a model and runs it: MiniLM on a few sentences, or any ONNX file on made-up inputs.

python examples/demo.py [MODEL.onnx]
"""

import sys
import time
import timeit

import numpy as np
from tokenizers import Tokenizer

import tenjit
from tenjit.cli.data import choose_sizes, make_inputs
from tenjit.compiler.sources import download
from tenjit.frontends.onnx import load_model
from tenjit.hub import fetch

MINILM = "hf://Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A compiler turns a model into machine code.",
    "The network is translated to native instructions.",
    "My cat sleeps on the windowsill all afternoon.",
    "The kitten naps in the sun.",
]


def compile_and_report(source: str) -> tenjit.Model:
    path = download(source, tenjit.Options())
    start = time.perf_counter()
    model = tenjit.compile(path, cache=False)  # To show the true compile time.
    print(f"Compiled {source} in {time.perf_counter() - start:.2f} s")
    print(f"{len(load_model(path).graph.node)} nodes -> {len(model.kernels)} kernels")
    return model


def run_and_report(model: tenjit.Model, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    results = model.run(feeds)
    seconds = np.median(timeit.repeat(lambda: model.run(feeds), number=1, repeat=9))
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
    print(f"A call on {shapes or 'no inputs'} takes {seconds * 1e3:.2f} ms\n")
    return results


def compare_sentences() -> None:
    model = compile_and_report(f"{MINILM}/onnx/model.onnx")
    tokenizer = Tokenizer.from_file(str(fetch(f"{MINILM}/tokenizer.json")))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(SENTENCES)
    mask = np.array([encoding.attention_mask for encoding in encodings])
    feeds = {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": mask,
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }
    (hidden,) = run_and_report(model, feeds).values()
    embeddings = (hidden * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("Cosine similarities:")
    for sentence, row in zip(SENTENCES, embeddings @ embeddings.T):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)


def try_model(source: str) -> None:
    model = compile_and_report(source)
    feeds = make_inputs(model.inputs, choose_sizes(model.inputs, {}))
    for name, result in run_and_report(model, feeds).items():
        print(f"{name}: {result.dtype}{list(result.shape)}, starting {result.ravel()[:4]}")


if __name__ == "__main__":
    try:
        try_model(sys.argv[1]) if sys.argv[1:] else compare_sentences()
    except tenjit.Error as error:
        sys.exit(f"error: {error}")
