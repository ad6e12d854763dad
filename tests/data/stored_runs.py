"""Data that 0.2.0 read in another way than a new run does. Its images are only text."""

import io
import json

from tests.data.downloads import tarred

ROWS = range(64)
FILES = {f"{n}.png": f"image {n}" for n in ROWS}


def table(header, cell):
    rows = (f"{n}.png,{cell(n)}" for n in reversed(ROWS))
    return {**FILES, "train.csv": "\n".join([header, *rows])}


def cranes():
    import pyarrow.parquet

    features = {"label": {"names": ["crane", "dog", "crane"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    files = {}
    for name, rows in (("train", ROWS[:50]), ("validation", ROWS[50:])):
        images = [{"bytes": b"image %d" % n, "path": f"{n}.png"} for n in rows]
        columns = {"image": images, "label": [n % 3 for n in rows]}
        pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), out := io.BytesIO())
        files[f"{name}.parquet"] = out.getvalue()
    return files


def repeated_keys():
    samples = [[(f"{n % 40}.png", f"image {n}"), (f"{n % 40}.cls", str(n % 2))] for n in ROWS]
    return {"train-00000-of-00002.tar": tarred(sum(samples, []))}


def listed_tags():
    labels = [json.dumps({"label": ["ab"[n % 2]]}) for n in ROWS]
    samples = [[(f"{n}.png", f"image {n}"), (f"{n}.json", labels[n])] for n in ROWS]
    return {"train-0.tar": tarred(sum(samples, []))}


SPACE = ["DATA.LABEL_SEPARATOR", "space"]
# Each has a function that makes its files, the kind of target, and config keys.
CASES = {
    "0 and 13": (lambda: table("file,label", lambda n: 13 * (n % 2)), "class", []),
    "0 and 14": (lambda: table("file,label", lambda n: 14 * (n % 2)), "class", []),
    "from 1": (lambda: table("file,label", lambda n: 1 + n % 3), "class", []),
    "a class NA": (lambda: table("file,label", lambda n: ["EU", "NA"][n % 2]), "class", []),
    "a late note": (
        lambda: table("file,kind,x", lambda n: f"{n % 2},{'y' * (n < 9)}"),
        "class",
        [],
    ),
    "a late tag": (lambda: table("file,a,b,c", lambda n: f"{n % 2},1,{'1' * (n < 9)}"), "tags", []),
    "blanks": (lambda: table("file,a,b", lambda n: ["1,", ",1"][n % 2]), "tags", []),
    "tags from 1": (lambda: table("file,tags", lambda n: ["1 2", "3"][n % 2]), "tags", SPACE),
    "sparse tags": (lambda: table("file,tags", lambda n: ["0 20", "3"][n % 2]), "tags", SPACE),
    "phrases": (lambda: table("file,tags", lambda n: ["a b", "c d"][n % 2]), "tags", []),
    "vectors": (lambda: table("file,tags", lambda n: f"0 {n % 2} 0"), "tags", SPACE),
    "confidence": (
        lambda: table("file,label,confidence", lambda n: f"t{n % 3},{n % 2}"),
        "tags",
        [],
    ),
    "a late number": (lambda: table("file,a,b", lambda n: f"{n},{'7' * (n < 9)}"), "numbers", []),
    "garbled symbols": (lambda: table("file,label", lambda n: "○×"[n % 2]), "class", []),
    "listed tags": (listed_tags, "tags", []),
    "cranes": (cranes, "class", []),
    "repeated keys": (repeated_keys, "class", []),
}
