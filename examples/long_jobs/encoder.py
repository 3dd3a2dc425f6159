"""Sentence embeddings from all-MiniLM-L6-v2, in ONNX, on the CPU."""

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
MOST_TOKENS = 256


class Encoder:
    """Making one downloads the model, about 90 MB, unless it is in the Hugging Face cache."""

    def __init__(self) -> None:
        self._session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.truncation, tokenizer.padding = Truncation(MOST_TOKENS), Padding()
        self._tokenizer = tokenizer.compile()

    def encode(self, texts: list[str]) -> numpy.ndarray:
        """A row of length 1 for each text: the mean of its tokens' vectors."""
        encoded = self._tokenizer.encode_batch(texts)
        ids = numpy.array([each.ids for each in encoded], dtype="int64")
        mask = numpy.array([each.attention_mask for each in encoded], dtype="int64")
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
        sums = (self._session.run(None, feed)[0] * mask[:, :, None]).sum(axis=1)
        return (sums / numpy.linalg.norm(sums, axis=1, keepdims=True)).astype("float32")
