"""Exporting transformers models with each of torch's exporters at its defaults."""

import numpy as np

from corpus_inputs import run, text_feeds

BATCH = {0: "batch"}
BATCH_SEQ = {0: "batch", 1: "sequence"}


def load(class_name, repo):
    import transformers

    return getattr(transformers, class_name).from_pretrained(repo, dtype="float32").eval()


def export(path, model, feeds, inputs, outputs, opset=None, call=None):
    """Export with TorchScript at `opset`, or with dynamo if there is no opset.

    `inputs` and `outputs` map names to dynamic axes. The model is traced on the last
    feeds, and the file is compared with torch on all of them. Returns the exporter's name.
    """
    import torch

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *args):
            if call:
                return call(self.model, *args)
            result = self.model(**dict(zip(inputs, args, strict=True)))
            return tuple(result[name] for name in outputs)

    def tensors(feed):
        return tuple(torch.from_numpy(feed[name]) for name in inputs)

    if opset:
        options = {"dynamo": False, "opset_version": opset, "dynamic_axes": inputs | outputs}
    else:
        shapes = (tuple(inputs.values()),)
        options = {"dynamo": True, "dynamic_shapes": shapes, "external_data": False}
    flat = Flat().eval()
    with torch.no_grad():
        expected = [flat(*tensors(feed)) for feed in feeds]
        names = {"input_names": list(inputs), "output_names": list(outputs)}
        torch.onnx.export(flat, tensors(feeds[-1]), str(path), verbose=False, **names, **options)
    for feed, wanted in zip(feeds, expected, strict=True):
        for got, want in zip(run(path, feed), wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-2 * float(want.abs().max()))
    return f"torch {torch.__version__.split('+')[0]} {'TorchScript' if opset else 'dynamo'}"


def export_decoder(path, repo, opset=None):
    """A causal language model with past key values, on left-padded prompts.

    feeds0 is one decoding step; feeds1 adds several tokens to a batch of three.
    """
    import torch
    from transformers import DynamicCache

    model = load("AutoModelForCausalLM", repo)
    layers = range(model.config.num_hidden_layers)
    slots = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]

    def call(model, input_ids, attention_mask, position_ids, *past):
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        ).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    feeds = []
    for text, new in zip(text_feeds(repo, padding_side="left"), (1, 5), strict=True):
        ids, mask = text["input_ids"], text["attention_mask"]
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        with torch.no_grad():
            _, *past = call(model, *(torch.tensor(a[:, :-new]) for a in (ids, mask, positions)))
        feed = {
            "input_ids": ids[:, -new:].copy(),
            "attention_mask": mask,
            "position_ids": positions[:, -new:].copy(),
        }
        feeds.append(
            feed | {f"past.{s}": t.contiguous().numpy() for s, t in zip(slots, past, strict=True)}
        )
    inputs = {
        "input_ids": BATCH_SEQ,
        "attention_mask": {0: "batch", 1: "total_sequence"},
        "position_ids": BATCH_SEQ,
    } | {f"past.{slot}": {0: "batch", 2: "past_sequence"} for slot in slots}
    outputs = {"logits": BATCH_SEQ} | {
        f"present.{slot}": {0: "batch", 2: "total_sequence"} for slot in slots
    }
    return repo, export(path, model, feeds, inputs, outputs, opset, call), feeds
