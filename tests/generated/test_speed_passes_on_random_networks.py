"""Each speed pass keeps the values of random networks on which it fires, without verification."""

from functools import partial

import numpy as np
import pytest

import random_networks as networks
from generated_checks import (
    accepted_runs,
    assert_close,
    check_seeds,
    right_or_refused,
    session,
    transformed,
)
from onnxpass_passes.speed.candidates import CANDIDATES

NETWORKS = {
    "fuse_runtime_idioms": [networks.image_network, networks.transformer],
    "lift_convolutions": [networks.signal_network],
    "use_winograd": [partial(networks.signal_network, wide=1)] * 3 + [networks.counting_layer],
    "upsample_last": [partial(networks.image_network, upsampling=0.8)],
    "keep_blocked_layout": [partial(networks.image_network, upsampling=0)] * 3
    + [networks.counting_layer],
    "push_down_slices": [partial(networks.transformer, head="picking")] * 3
    + [networks.transformer, networks.dense_layers],
    "skip_padding": [networks.transformer],
    "fuse_rotary_embedding": [networks.decoder_attention],
    "share_key_value_heads": [networks.decoder_attention],
    "fuse_multi_head_attention": [networks.decoder_attention, networks.transformer],
    "flatten_tokens": [networks.transformer, networks.dense_layers],
    "merge_projections": [networks.transformer, networks.dense_layers],
    "dense_as_convolution": [networks.dense_layers] * 3 + [networks.transformer],
}


def test_every_candidate_has_networks():
    assert list(NETWORKS) == [candidate.pass_name for candidate in CANDIDATES]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_pass_alone(name):
    def check(seed):
        rng = np.random.default_rng([seed, *name.encode()])
        proto, feeds = NETWORKS[name][seed % len(NETWORKS[name])](rng)
        return right_or_refused(proto, name, feeds, atol=1e-4)

    check_seeds(check, 12, least_right=0.1)


def test_passes_after_one_another_as_the_tuner_runs_them():
    kinds = list(dict.fromkeys(kind for kinds in NETWORKS.values() for kind in kinds))

    def check(seed):
        rng = np.random.default_rng(seed)
        proto, feeds = kinds[seed % len(kinds)](rng)
        chosen = [f"{name}, simplify" for name in NETWORKS if rng.random() < 0.7]
        pipeline = ", ".join(["simplify, fuse(attention=False), simplify", *chosen])
        return right_or_refused(proto, pipeline, feeds, atol=1e-4)

    check_seeds(check, 6)


@pytest.mark.parametrize(
    ("pipeline", "part"),
    [
        (
            'zero_padded_outputs(mask="mask")',
            lambda y, feeds: np.where(feeds["mask"][..., None], y, 0),
        ),
        ('last_token_only(output="y0")', lambda y, feeds: y[:, -1:]),
    ],
    ids=["zero_padded_outputs", "last_token_only"],
)
def test_an_edit_keeps_its_part_of_the_output(pipeline, part):
    def check(seed):
        proto, feeds = networks.transformer(np.random.default_rng(seed), head="hidden")
        after = transformed(proto, pipeline)
        if after is None:
            return "refused"
        run = session(after)
        for given, (y,) in accepted_runs(proto, feeds):
            if y.shape[1] or "zero" in pipeline:  # No tokens have no last one.
                assert_close([part(y, given)], run(given), atol=1e-4)
        return "right"

    check_seeds(check, 4)
