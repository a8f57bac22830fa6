"""Tensors into and out of the command: every format as its own writer saves it, and damaged."""

import io
import json
import resource
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

TYPES = {
    "bool": np.bool_,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
KERNELS = """
@kernel
def copy(X: T[A, B, C], Y: T[A, B, C]):
    for a, b, c in parallel(A, tiles(B), tiles(C)):
        Y[a, b, c] = X[a, b, c]

@kernel
def keep(X: T[N]):
    for n in parallel(tiles(N)):
        X[n] = X[n]

@kernel
def twice(X: f32[N], Flags: bool[N], Wide: f64[N]):
    for n in parallel(tiles(N)):
        Flags[n], Wide[n] = X[n] > 1, X[n]
        X[n] = 2 * X[n]
"""
PLAIN = np.arange(6, dtype=np.float32)


@pytest.fixture
def run(tilec, tmp_path):
    (tmp_path / "k.tile").write_text(KERNELS)

    def run(kernel, *arguments, **options):
        call = ["run", f"k.tile:{kernel}", "--target", "interp", "--json", *arguments]
        return tilec(*call, cwd=tmp_path, **options)

    return run


def output(done, name="X"):
    return json.loads(done.stdout)["outputs"][name]


def sample(name):
    dtype = np.dtype(TYPES[name])
    if name[0] in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.max, *range(22)], dtype).reshape(2, 3, 4)
    return ((np.arange(24) % 5 - 2) * 0.75).astype(dtype).reshape(2, 3, 4)


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def npy_with(header, data=b"\0" * 24):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def safetensors_with(header, data=b"\0" * 24):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def zip_with(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def flipped(content, index):
    return content[:index] + bytes([content[index] ^ 0x40]) + content[index + 1 :]


@pytest.mark.parametrize("name", TYPES)
def test_every_type_goes_through_both_formats(run, tmp_path, name):
    array = sample(name)
    swapped = array if name == "bf16" else array.astype(array.dtype.newbyteorder(">"))
    np.save(tmp_path / "x.npy", np.asfortranarray(swapped))
    got = output(run("copy", "X=x.npy", "--out", "y.safetensors"), "Y")
    assert got == {"dtype": name, "shape": [2, 3, 4], "data": array.ravel().tolist()}
    saved = safetensors.numpy.load_file(tmp_path / "y.safetensors")["Y"]
    assert (saved.dtype, saved.tobytes()) == (array.dtype, array.tobytes())

    run("copy", "X=y.safetensors:Y", "--out", "new/folder")
    widened = array.astype(np.float32) if name == "bf16" else array
    assert (tmp_path / "new/folder/Y.npy").read_bytes()[128:] == widened.tobytes()
    np.testing.assert_array_equal(np.load(tmp_path / "new/folder/Y.npy"), widened, strict=True)


@pytest.mark.parametrize(
    "content",
    [
        npy_bytes(PLAIN, (2, 0)),
        npy_bytes(PLAIN, (3, 0)),
        npy_bytes(PLAIN) + npy_bytes(PLAIN + 1),
        npy_with('{"shape":(6L,),"fortran_order":True,"descr":"=f4"}', PLAIN.tobytes()),
        zip_with({"readme.txt": "no array", "only.npy": npy_bytes(PLAIN)}),
        zip_with({"W.npy": npy_bytes(-PLAIN), "X.npy": npy_bytes(PLAIN)}, zipfile.ZIP_DEFLATED),
        safetensors.numpy.save({"X": PLAIN, "other": -PLAIN}, metadata={"format": "np"}),
        safetensors.numpy.save({"X": PLAIN}, metadata={"a\0": "b\0c", "d": "\\u0000"}),
    ],
    ids=["v2", "v3", "appended", "python-2", "sole-member", "named-member", "named-tensor", "nul"],
)
def test_the_format_is_told_by_the_content(run, tmp_path, content):
    (tmp_path / "a:b é.bin").write_bytes(content)
    assert output(run("keep", "X=a:b é.bin"))["data"] == PLAIN.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("zip64", [False, True])
def test_npz(run, tmp_path, monkeypatch, save, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
    array = np.random.default_rng(0).random((3, 100, 70))
    save(tmp_path / "d.npz", **{"first": PLAIN, "layer/0:w": np.asfortranarray(array)})
    assert output(run("copy", "X=d.npz:layer/0:w"), "Y")["data"] == array.ravel().tolist()


def test_the_scales_of_mx_formats_are_bytes(run, tmp_path):
    header = entry(dtype="F8_E8M0", shape=[1, 2, 3], data_offsets=[0, 6])
    (tmp_path / "m.safetensors").write_bytes(safetensors_with(header, bytes(range(125, 131))))
    got = output(run("copy", "X=m.safetensors:X"), "Y")
    assert got == {"dtype": "u8", "shape": [1, 2, 3], "data": [*range(125, 131)]}


@pytest.mark.parametrize("padding", [0, 1])
def test_one_tensor_of_a_huge_file_costs_only_its_own_size(run, tilec, tmp_path, padding):
    array, skipped = np.arange(20000, dtype=np.float32), 64 << 30
    entries = {
        "huge": {"dtype": "U8", "shape": [skipped], "data_offsets": [0, skipped]},
        "w": {"dtype": "F32", "shape": [20000], "data_offsets": [skipped, skipped + 80000]},
    }
    with open(tmp_path / "m.safetensors", "wb") as file:
        file.write(safetensors_with(json.dumps(entries).ljust(256 + padding), b""))
        file.seek(skipped, io.SEEK_CUR)
        file.write(array.tobytes())

    def cap_memory():
        if b"__asan_init" not in tilec.path.read_bytes():  # which reserves terabytes
            resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    assert output(run("keep", "X=m.safetensors:w", preexec_fn=cap_memory))["data"] == array.tolist()


@pytest.mark.parametrize("length", [3, 30000])
def test_an_input_file_is_never_modified(run, tmp_path, length):
    np.save(tmp_path / "X.npy", np.ones(length, np.float32))
    before = (tmp_path / "X.npy").read_bytes()
    assert output(run("twice", "X=X.npy"))["data"] == [2] * length
    assert "would replace ./X.npy" in run("twice", "X=X.npy", "--out", ".", status=2).stderr
    assert (tmp_path / "X.npy").read_bytes() == before
    assert not (tmp_path / "Flags.npy").exists()


def test_outputs_are_written_whole_or_not_at_all(run, tmp_path):
    run("twice", "X=[1,2]", "--out", "out")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    done = run("twice", "N=1000", "--out", "out", status=1, preexec_fn=limit_files)
    assert "Wide.npy: cannot write it: File too large" in done.stderr
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_outputs_of_several_widths_share_one_file(run, tmp_path):
    run("twice", "X=[1,2,3]", "--out", "all.safetensors")
    saved = safetensors.numpy.load_file(tmp_path / "all.safetensors")
    assert {name: array.tolist() for name, array in saved.items()} == {
        "X": [2, 4, 6],
        "Flags": [False, True, True],
        "Wide": [1, 2, 3],
    }


@pytest.mark.parametrize(
    ("array", "to", "result"),
    [
        (np.array([0.1, np.inf]), "f32", [float(np.float32(0.1)), "inf"]),
        (np.array([-128, 127]), "i8", [-128, 127]),
        (np.array([2**24, -(2**63)]), "f32", [2**24, -(2**63)]),
        (np.array([0, 1]), "bool", [False, True]),
        (np.array([1.0]), "i32", "floats are not turned into integers"),
        (np.array([0, 128]), "i8", "cannot hold 128, element 1"),
        (np.array([-1]), "u64", "cannot hold -1"),
        (np.array([2**63], np.uint64), "i64", "cannot hold 9223372036854775808"),
        (np.array([2**24 + 1]), "f32", "cannot hold 16777217"),
        (np.array([2**63 - 1]), "f64", "cannot hold 9223372036854775807"),
        (np.array([2]), "bool", "cannot hold 2"),
    ],
)
def test_conversion(run, tmp_path, array, to, result):
    np.save(tmp_path / "x.npy", array)
    refused = isinstance(result, str)
    done = run("keep", "X=x.npy", f"T={to}", status=int(refused))
    assert (result if refused else "note: X: converted x.npy from") in done.stderr
    assert refused or output(done)["data"] == result


@pytest.mark.parametrize(
    ("written", "to", "result"),
    [
        ("[-9223372036854775808, 9007199254740993]", "i64", [-(2**63), 2**53 + 1]),
        (" [18446744073709551615,0xFF, ]", "u64", [2**64 - 1, 255]),
        ("[nan,-inf,Infinity,1e-320]", "f64", ["nan", "-inf", "inf", 1e-320]),
        ("[True,false,1]", "bool", [True, False, True]),
        ("[]", "f32", []),
        ("[256]", "u8", "`256` does not fit"),
        ("[-1]", "u8", "`-1` does not fit"),
        ("[18446744073709551616]", "u64", "does not fit"),
        ("[1.5]", "i32", "`1.5` is not an integer"),
        ("[one]", "f32", "`one` is not a number"),
        ("[1 2]", "f32", "a comma is missing"),
        ("[1,,2]", "f32", "a number is missing"),
        ("[1,", "f32", "a `]` is missing"),
        ("[1]]", "f32", "more after the last"),
        ("[[1],[1,2]]", "f32", "the rows differ in length: 1, then 2"),
        ("[[1],2]", "f32", "lists and numbers are mixed"),
        ("[" * 5000, "f32", "at most 8 axes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_written_out(run, written, to, result):
    refused = isinstance(result, str)
    done = run("keep", f"X={written}", f"T={to}", status=int(refused))
    assert result in done.stderr if refused else output(done)["data"] == result


def described(descr="'<f4'", order="False", shape="(6,)"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}"


def entry(**changes):
    return {"X": {"dtype": "F32", "shape": [6], "data_offsets": [0, 24], **changes}}


DEFLATED = zip_with({"X.npy": npy_bytes(PLAIN)}, zipfile.ZIP_DEFLATED)
DAMAGED = {
    "it is empty": b"",
    "not an .npy, .npz, .safetensors or .gguf": b"1,2,3\n4,5,6\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "f32[6] needs 24 bytes, and 23 are left": npy_bytes(PLAIN)[:-1],
    "the header needs 118 bytes": npy_bytes(PLAIN)[:50],
    "version 4.0": b"\x93NUMPY\4\0" + bytes(20),
    "over the limit of 1048576": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    "dtype `<c8`": npy_bytes(PLAIN.astype(np.complex64)),
    "dtype `|O`": npy_bytes(PLAIN.astype(object)),
    "dtype `?[2J`": npy_with(described(descr="'\x1b[2J'")),
    "holds records": npy_bytes(np.zeros(2, "f4,i4")),
    "expected a length": npy_with(described(shape="(-1,)")),
    "expected True or False": npy_with(described(order="0")),
    "expected its end": npy_with(described() + "\0\0"),
    "lacks `shape`": npy_with("{'descr': '<f4', 'fortran_order': False}"),
    "more than 8 axes": npy_bytes(np.zeros((1,) * 9)),
    "a length in its shape overflows": npy_with(described(shape=f"({2**64},)")),
    f"f32[{2**62}, 4] overflows": npy_with(described(shape=f"({2**62}, 4)")),
    f"f32[{2**62}, 4, 0] overflows": npy_with(described(order="True", shape=f"({2**62}, 4, 0)")),
    "it has no directory": DEFLATED[:-10],
    "checksum is wrong": flipped(zip_with({"X.npy": npy_bytes(PLAIN)}), 170),
    "does not decompress": DEFLATED[:35] + b"\xff" + DEFLATED[36:],
    "more bytes than it can hold": flipped(DEFLATED, DEFLATED.index(b"PK\1\2") + 27),
    "only deflate is known": zip_with({"X.npy": npy_bytes(PLAIN)}, zipfile.ZIP_BZIP2),
    "without .npy arrays": zip_with({"model/data.pkl": "pickled"}),
    "say which of its 2 tensors": safetensors.numpy.save({"a": PLAIN, "b": PLAIN}),
    "over the limit of 16777216": struct.pack("<Q", 2**63) + b"{}",
    "header is damaged at byte": safetensors_with('{"X": '),
    "duplicate object key": safetensors_with('{"X": {}, "X": {}}'),
    "holds no tensors": safetensors_with({"__metadata__": {}}),
    "dtype `F6_E2M3`": safetensors_with(entry(dtype="F6_E2M3")),
    "not a count": safetensors_with(entry(shape=[-6])),
    "[0, 20] do not fit f32[6]": safetensors_with(entry(data_offsets=[0, 20])),
    "[-24, 0] do not fit": safetensors_with(entry(data_offsets=[-24, 0])),
    "needs 24 bytes, and 0 are left": safetensors_with(entry(data_offsets=[2**62, 2**62 + 24])),
    "entry is damaged": safetensors_with(entry(data_offsets=[0])),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_named_with_the_cause(run, tmp_path, message):
    (tmp_path / "bad.bin").write_bytes(DAMAGED[message])
    done = run("keep", "X=bad.bin", status=1)
    assert "bad.bin" in done.stderr
    assert message in done.stderr


def test_a_wrong_key_or_path(run, tmp_path):
    np.savez(tmp_path / "d.npz", weight=PLAIN, bias=PLAIN)
    assert "did you mean `weight`?" in run("keep", "X=d.npz:wieght", status=1).stderr
    assert "it holds weight, bias" in run("keep", "X=d.npz:other", status=1).stderr
    assert "e.npz: cannot open it: No such file" in run("keep", "X=e.npz:bias", status=1).stderr
    assert "not a regular file" in run("keep", "X=./", status=1).stderr
