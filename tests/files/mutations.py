"""Read seeded mutations of our own files, and count the outcomes. Run as a script."""

import faulthandler
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import scipy.io

import sparsekit as sk
from tests.files.helpers import dense, random_matrix

SECONDS_TO_A_HANG = 60  # leaves time to compile on a busy machine


def originals(folder, matrix):
    """Each file's name, which starts with "checked" if no change to it may go unnoticed."""
    sk.save(folder / "plain.h5", matrix, checksum=False)
    scipy.io.hb_write(folder / "plain.rua", matrix)
    sk.save(folder / "checked-by-default.h5", matrix)
    sk.save(folder / "coordinates.h5", matrix.tocoo())
    sk.save(folder / "blocks.h5", matrix.tobsr((2, 3)), compression="lzf")
    sk.save(folder / "checked.h5", matrix, "a/K", compression="gzip")
    sk.save(folder / "checked.h5ad", matrix)
    with sk.writer(folder / "checked-rows.h5", 12, float, compression="gzip") as w:
        w.append(matrix)
    sk.save(folder / "checked.npz", matrix)
    sk.save(folder / "checked.mtx.gz", matrix)
    sk.save(folder / "plain.mtx", matrix)
    sk.save(folder / "plain.npy", matrix.toarray())
    sk.save(folder / "plain.csv", matrix.toarray())
    scipy.io.savemat(folder / "plain.mat", {"P": {"A": matrix}})
    scipy.io.savemat(folder / "plain-4.mat", {"A": matrix}, format="4")
    scipy.io.savemat(folder / "checked.mat", {"A": matrix}, do_compression=True)
    return sorted(path.name for path in folder.iterdir())


def mutate(content, rng):
    at = rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8)))  # padding would prove little
    match rng.integers(4):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + bytes([content[at] ^ 1 << rng.integers(8)]) + content[at + 1 :]
        case 2:
            return content[:at] + b"\xff\xff\xff\x7f" + content[at + 4 :]
    return content[:at] + rng.bytes(8) + content[at + 8 :]


def outcome(path, expected):
    try:
        loaded = sk.load(path)
        if ".h5" in path.name and getattr(loaded, "format", None) == "csr":
            with sk.open(path) as F:
                F[::2]
    except (ValueError, MemoryError):
        return "refused"
    same = loaded.shape == expected.shape and np.array_equal(dense(loaded), expected)
    return "same" if same else "changed"


def main(folder, trials):
    warnings.simplefilter("error")
    faulthandler.enable()
    rng = np.random.default_rng(8)
    matrix = random_matrix(rng, (10, 12))
    counts = {}
    for name in originals(folder, matrix):
        content, counts[name] = (folder / name).read_bytes(), Counter()
        assert outcome(folder / name, matrix.toarray()) == "same", name
        for trial in range(trials):
            print(name, trial, file=sys.stderr)
            (folder / name).write_bytes(mutate(content, rng))
            faulthandler.dump_traceback_later(SECONDS_TO_A_HANG, exit=True)
            counts[name][outcome(folder / name, matrix.toarray())] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
