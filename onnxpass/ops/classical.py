"""The ops of `ai.onnx.ml`, which treat each row of a [rows, features] tensor alone."""

from __future__ import annotations

import functools

from onnxpass.ops import table
from onnxpass.ops.axes import Equation
from onnxpass.ops.table import Trait

declare = functools.partial(table.declare, domain="ai.onnx.ml")

declare("CategoryMapper", traits=Trait.UNARY)
declare("Binarizer", "LabelEncoder", traits=Trait.UNARY | Trait.STEP)
declare("Scaler", axes="nf->nf", positional="f")
declare("Imputer", traits=Trait.STEP, axes="nf->nf", positional="f")
declare("Normalizer", traits=Trait.SINGULAR, axes="nf->nf", mixed="f")
declare("OneHotEncoder", traits=Trait.STEP, axes="...->..._")
declare("ArrayFeatureExtractor", axes="...nf->...n_", positional="f")
declare("LinearRegressor", "SVMRegressor", axes="nf->n_")
declare("TreeEnsemble", "TreeEnsembleRegressor", traits=Trait.STEP, axes="nf->n_")
declare(
    *("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"),
    traits=Trait.STEP,
    axes="nf->n,n_",
)
declare(
    "FeatureVectorizer",
    axes=lambda node: Equation(",".join(["n_"] * node.input_count) + "->n_")(node),
)
declare("ZipMap")
