"""Embeds each line of a text file with MiniLM, on a Dask cluster.

python examples/embed_with_dask.py CORPUS.txt OUT.npy [SCHEDULER]

Without a scheduler's address, it starts a cluster on this machine. The model is compiled once,
here, and each worker gets its code and weights when it joins. If a worker is lost, Dask gives its
batches to the others.
"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, as_completed, get_worker
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tenjit

MINILM = "Xenova/all-MiniLM-L6-v2"
BATCH = 16


class Encoder(WorkerPlugin):
    """As a plugin it is sent once to each worker, and not with every task."""

    name = "encoder"

    def __init__(self, model: tenjit.Model, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    def encode(self, texts: list[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(texts)
        mask = np.array([each.attention_mask for each in encodings])
        hidden = self.model(
            input_ids=np.array([each.ids for each in encodings]),
            attention_mask=mask,
            token_type_ids=np.array([each.type_ids for each in encodings]),
        )
        sums = hidden.sum(axis=1, where=mask[..., None] == 1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def encode_on_worker(texts: list[str]) -> np.ndarray:
    return get_worker().plugins[Encoder.name].encode(texts)


def embed(client: Client, encoder: Encoder, texts: Sequence[str]) -> np.ndarray:
    """A row of unit length for each text."""
    client.register_plugin(encoder)
    # Texts of like length share a batch, so that little of it is padding.
    order = np.argsort([len(text) for text in texts], kind="stable")
    batches = [order[start : start + BATCH] for start in range(0, len(texts), BATCH)]
    work = [[texts[row] for row in batch] for batch in batches]
    rows_of = dict(zip(client.map(encode_on_worker, work, pure=False), batches))
    embeddings = np.empty((len(texts), encoder.model.outputs[0].shape[-1]), np.float32)
    for future in as_completed(rows_of):
        embeddings[rows_of.pop(future)] = future.result()
        future.release()
    return embeddings


def local_cluster(**options: int) -> LocalCluster:
    return LocalCluster(host="127.0.0.1", dashboard_address=None, **options)


def main(corpus: str, output: str, scheduler: str | None = None) -> None:
    texts = Path(corpus).read_text(encoding="utf-8").splitlines()
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    # A call releases the GIL, so Dask's own threads fill the cores. Where the workers' CPUs differ
    # from this one, add a target that they all have, such as target="x86-64-v3".
    model = tenjit.compile(f"hf://{MINILM}/onnx/model.onnx", threads=1)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client(scheduler or stack.enter_context(local_cluster())))
        embeddings = embed(client, Encoder(model, tokenizer), texts)
    np.save(output, embeddings)
    print(f"Wrote {len(embeddings)} rows of {embeddings.shape[1]} to {output}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (tenjit.Error, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
