"""Plausible inputs for the corpus: tokenized sentences, synthesized speech and drawn pictures."""

import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFilter, ImageFont

TEXTS = [
    "The film starts slowly, but its last hour is the best thing I have seen this year.",
    "A compiler rewrites a program in many small passes, and each pass has to keep the "
    "meaning of the program while making it a little simpler or faster than it was before.",
    "What a dull, tiresome mess.",
    "Paris is the capital of France and lies on the Seine.",
]
TEXT_BATCHES = [TEXTS[:1], TEXTS[1:]]
PHONEMES = [
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",
    "həlˈoʊ wˈɜːld, ðɪs ɪz ɐ tˈɛst.",
    "ɡʊd mˈɔːɹnɪŋ.",
]
PIPER = "rhasspy/piper-voices"
PIPER_FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def run(path, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def text_feeds(repo, names=("input_ids", "attention_mask"), padding_side="right"):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = [tokenizer(texts, padding=True, return_tensors="np") for texts in TEXT_BATCHES]
    return [{name: batch[name].astype(np.int64) for name in names} for batch in batches]


def nchw(images, mean, std):
    pixels = np.stack([np.asarray(image) for image in images]) / 255
    return np.ascontiguousarray(((pixels - mean) / std).transpose(0, 3, 1, 2), np.float32)


def pictures(batch, height, width):
    """Coloured shapes on a smooth background, normalized as for ImageNet."""
    rng = np.random.default_rng(batch)
    images = []
    for _ in range(batch):
        image = Image.fromarray(rng.integers(40, 216, (4, 4, 3), np.uint8))
        image = image.resize((width, height), Image.BICUBIC)
        draw = ImageDraw.Draw(image)
        for shape in [draw.ellipse, draw.rectangle] * 5:
            x, y = rng.integers(0, (width, height))
            w, h = rng.integers(10, (width // 3, height // 3))
            shape((x, y, x + w, y + h), fill=tuple(rng.integers(0, 256, 3).tolist()))
        images.append(image.filter(ImageFilter.GaussianBlur(1)))
    return nchw(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def pages(batch, height, width):
    """Lines of black text on white, normalized as for PaddleOCR."""
    font = ImageFont.load_default(30)
    images = []
    for index in range(batch):
        image = Image.new("RGB", (width, height), "white")
        for line, y in enumerate(range(4, height - 36, 56)):
            text = TEXTS[(index + line) % len(TEXTS)]
            ImageDraw.Draw(image).text((8, y), text, fill="black", font=font)
        images.append(image)
    return nchw(images, 0.5, 0.5)


def piper_feeds(sentences):
    config = json.loads(Path(hf_hub_download(PIPER, PIPER_FILE + ".json")).read_text("utf-8"))
    ids = config["phoneme_id_map"]
    rows = [[ids[c][0] for c in "_".join(f"^{sentence}$")] for sentence in sentences]
    longest = max(map(len, rows))
    return {
        "input": np.array([row + [0] * (longest - len(row)) for row in rows], np.int64),
        "input_lengths": np.array([len(row) for row in rows], np.int64),
        # noise, length, duration noise: with no noise the model is deterministic
        "scales": np.array([0, 1, 0], np.float32),
    }


@functools.cache
def utterance(index):
    """One sentence spoken by the Piper voice, at 16 kHz."""
    audio = run(hf_hub_download(PIPER, PIPER_FILE), piper_feeds([PHONEMES[index]]))[0].ravel()
    positions = np.arange(0, len(audio), 22050 / 16000)
    return np.interp(positions, np.arange(len(audio)), audio).astype(np.float32)


def speech_feeds(repo):
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(repo)
    name = extractor.model_input_names[0]
    padding = "max_length" if name == "input_features" else True
    return [
        {name: extractor(clips, sampling_rate=16000, padding=padding, return_tensors="np")[name]}
        for clips in ([utterance(0)], [utterance(1), utterance(2)])
    ]
