"""A Piper voice and Whisper-tiny, as the Hub has them, against ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import tenjit
from tests.support.onnx_tools import normal

pytestmark = pytest.mark.slow

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "Xenova/whisper-tiny"


def both(repository, file):
    path = hf_hub_download(repository, file)
    return tenjit.compile(path), onnxruntime.InferenceSession(path)


def agreed(model, session, feeds, tolerance):
    got = model.run(feeds)
    for (name, mine), theirs in zip(got.items(), session.run(None, feeds), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), name
        assert np.linalg.norm(mine - theirs) <= tolerance * np.linalg.norm(theirs), name
    return got


def spectrum(audio):
    """The mean level in each of 32 bands, in decibels."""
    frames = audio.ravel()[: audio.size // 512 * 512].reshape(-1, 512) * np.hanning(512)
    power = (abs(np.fft.rfft(frames)[:, 1:]) ** 2).mean(0)
    return 10 * np.log10(power.reshape(32, -1).sum(1))


def test_a_piper_voice():
    model, session = both(*VOICE)
    voice = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_text())

    def feeds(phonemes, scales):
        ids = [n for sound in f"^{phonemes}" for n in (*voice["phoneme_id_map"][sound], 0)]
        ids = np.array([ids + voice["phoneme_id_map"]["$"]])
        return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32(scales)}

    sentence = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
    for phonemes, slowness in (sentence, 1), (sentence[:8], 1.3):
        agreed(model, session, feeds(phonemes, [0, slowness, 0]), 1e-3)

    scales = [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    usual = feeds(sentence, scales)
    (theirs,), first, second = session.run(None, usual), model(**usual), model(**usual)
    assert not np.array_equal(first, second)
    for mine in first, second:
        assert 0.75 < mine.size / theirs.size < 1.33
        assert abs(spectrum(mine) - spectrum(theirs)).mean() < 5


def test_whisper_tiny():
    encoder = both(WHISPER, "onnx/encoder_model.onnx")
    decoder = both(WHISPER, "onnx/decoder_model_merged.onnx")
    heard, *_ = agreed(*encoder, {"input_features": normal(1, 80, 3000) * 0.5}, 1e-3).values()
    past = [info.name for info in decoder[0].inputs if info.name.startswith("past")]
    feeds = {name: np.zeros((1, 6, 0, 64), np.float32) for name in past}
    feeds |= {"encoder_hidden_states": heard, "input_ids": np.array([[50258, 50259, 50359]])}
    for step in range(3):
        feeds["use_cache_branch"] = np.array([step > 0])
        results = agreed(*decoder, feeds, 1e-4)
        feeds["input_ids"] = results["logits"][:, -1:].argmax(-1)
        for name in past:
            if step == 0 or "decoder" in name:
                feeds[name] = results[name.replace("past_key_values", "present")]
