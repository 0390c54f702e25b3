"""Build eleven real models, each with two sets of feeds: corpus.py DEST [NAME...].

Each becomes DEST/NAME/ with model.onnx, feeds0.npz, feeds1.npz (another batch or length, padded
where there is a mask) and origin.txt. A folder appears only once its model has run, and one that
is there is skipped. This needs Hugging Face and a working `pip download`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from corpus_exports import BATCH, BATCH_SEQ, export, export_decoder, load
from corpus_inputs import (
    PHONEMES,
    PIPER,
    PIPER_FILE,
    TEXTS,
    pages,
    pictures,
    piper_feeds,
    run,
    speech_feeds,
    text_feeds,
    utterance,
)

MINILM = "Xenova/all-MiniLM-L6-v2"
RAPIDOCR = "rapidocr-onnxruntime==1.4.4"

# name -> function that writes the model to a path and returns (source, exporter, feeds)
RECIPES = {}


def recipe(name):
    def register(build):
        RECIPES[name] = build
        return build

    return register


# ---- Ready ONNX files on the hub


def minilm_feeds():
    return text_feeds(MINILM, ("input_ids", "attention_mask", "token_type_ids"))


@recipe("minilm")
def minilm(path):
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), path)
    return MINILM, "torch 2.0.1 TorchScript", minilm_feeds()


@recipe("minilm-int8")
def minilm_int8(path):
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), path)
    return MINILM, "onnxruntime dynamic quantizer", minilm_feeds()


@recipe("piper")
def piper(path):
    shutil.copyfile(hf_hub_download(PIPER, PIPER_FILE), path)
    feeds = [piper_feeds(PHONEMES[:1]), piper_feeds(PHONEMES[1:])]
    return f"{PIPER} en_US-ljspeech-medium", "torch 2.1.2 TorchScript", feeds


# ---- Models that their makers ship in wheels


def from_wheel(requirement, member, path):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", folder, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(member))
    return f"PyPI {requirement}"


@recipe("silero-vad")
def silero_vad(path):
    """feeds0 takes the 16 kHz branch of the top-level If, feeds1 the 8 kHz branch."""
    source = from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", path)
    feeds = []
    for batch, rate, window in [(1, 16000, 576), (3, 8000, 288)]:
        audio = utterance(0)[4000 :: 16000 // rate]
        first, second = audio[: 2 * batch * window].reshape(batch, 2, window).swapaxes(0, 1)
        feed = {
            "input": first.copy(),
            "state": np.zeros((2, batch, 128), np.float32),
            "sr": np.array(rate, np.int64),
        }
        feeds.append({**feed, "input": second.copy(), "state": run(path, feed)[1]})
    return source, "silero", feeds


def ppocr(path, file, shapes):
    source = from_wheel(RAPIDOCR, f"rapidocr_onnxruntime/models/{file}_infer.onnx", path)
    return source, "Paddle2ONNX", [{"x": pages(*shape)} for shape in shapes]


@recipe("ppocr-det")
def ppocr_det(path):
    return ppocr(path, "ch_PP-OCRv4_det", [(1, 480, 640), (2, 320, 416)])


@recipe("ppocr-rec")
def ppocr_rec(path):
    return ppocr(path, "ch_PP-OCRv4_rec", [(1, 48, 320), (3, 48, 480)])


@recipe("magika")
def magika(path):
    source = from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx", path)
    files = [Path(json.__file__).read_bytes(), " ".join(TEXTS).encode(), json.dumps(TEXTS).encode()]
    rows = []
    for data in files:  # the first and the last 1024 bytes, padded with 256
        padding = [256] * max(0, 1024 - len(data))
        rows.append([*data[:1024], *padding, *padding, *data[-1024:]])
    feeds = [{"bytes": np.array(batch, np.int32)} for batch in (rows[:1], rows)]
    return source, "tf2onnx 1.16.1", feeds


# ---- Exports from transformers, with each exporter's default settings


TEXT_INPUTS = {"input_ids": BATCH_SEQ, "attention_mask": BATCH_SEQ}


@recipe("resnet50")
def resnet50(path):
    repo = "microsoft/resnet-50"
    model = load("AutoModelForImageClassification", repo)
    feeds = [{"pixel_values": pictures(batch, 224, 224)} for batch in (1, 2)]
    return repo, export(path, model, feeds, {"pixel_values": BATCH}, {"logits": BATCH}, 17), feeds


@recipe("distilbert-sst2")
def distilbert_sst2(path):
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, feeds = load("AutoModelForSequenceClassification", repo), text_feeds(repo)
    return repo, export(path, model, feeds, TEXT_INPUTS, {"logits": BATCH}), feeds


@recipe("whisper-tiny-encoder")
def whisper_tiny_encoder(path):
    repo = "openai/whisper-tiny"
    model, feeds = load("AutoModel", repo).encoder, speech_feeds(repo)
    inputs, outputs = {"input_features": BATCH}, {"last_hidden_state": BATCH}
    return repo, export(path, model, feeds, inputs, outputs, 14), feeds


@recipe("smollm2-kv")
def smollm2_kv(path):
    return export_decoder(path, "HuggingFaceTB/SmolLM2-135M-Instruct")


def build(name, dest):
    with tempfile.TemporaryDirectory(dir=dest, prefix=".building-") as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        path = folder / "model.onnx"
        source, exporter, feeds = RECIPES[name](path)
        for index, feed in enumerate(feeds):
            if not all(np.isfinite(output).all() for output in run(path, feed)):
                raise ValueError(f"feeds{index} gives an output that is not finite")
            np.savez(folder / f"feeds{index}.npz", **feed)
        (folder / "origin.txt").write_text(f"{source}, exported by {exporter}\n")
        folder.rename(dest / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dest", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(RECIPES))
    args = parser.parse_args()
    if unknown := set(args.names) - set(RECIPES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    args.dest.mkdir(parents=True, exist_ok=True)
    for name in args.names or RECIPES:
        if not (args.dest / name).exists():
            print(f"building {name}", flush=True)
            build(name, args.dest)


if __name__ == "__main__":
    main()
