from onnxpass import op, rule, variables
from onnxpass.testing import assert_rewrites, assert_unchanged

x, inner, outer = variables("x inner outer")


@rule(op.Transpose(op.Transpose(x, perm=inner), perm=outer))
def merge_transposes(b, x, inner, outer):
    return b.Transpose(x, perm=[inner[axis] for axis in outer])


@rule(0.5 * x * (1 + op.Erf(x / 2**0.5)), since_opset=20)
def fuse_gelu(b, x):
    return b.Gelu(x)


GELU = """g (float[N,4] x) => (float[N,4] y) <float r = {0.70710678}, float o = {1}, float h = {%s}> {
  a = Mul(r, x)  e = Erf(a)  p = Add(e, o)  m = Mul(x, p)  y = Mul(m, h) }"""


def test_transposes_merge():
    assert_rewrites(
        merge_transposes,
        "g (float[N,3,4] x) => (float[?,?,?] y) { t = Transpose(x) y = Transpose<perm=[1,0,2]>(t) }",
        "g (float[N,3,4] x) => (float[?,?,?] y) { y = Transpose<perm=[1,2,0]>(x) }",
    )


def test_gelu_fuses_however_it_is_grouped():
    assert_rewrites(fuse_gelu, GELU % 0.5, ["Gelu"], opset=20)
    assert_unchanged(fuse_gelu, GELU % 0.6, opset=20)
