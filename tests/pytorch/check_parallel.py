"""Runs the train example and candle-tune under mpirun, and makes jobs break down. Linux only.

Usage: check_parallel.py THE_PROGRAM_OF_TESTS_PARALLEL FOLDER_OF_THOSE_BUILT_WITH_MPI
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tune_cases import TEMPLATES, byte_level_tokenizer, write_model

CHECKS = sys.argv[1]
TRAIN, TUNE = (Path(sys.argv[2], name) for name in ("train", "candle-tune"))
SECONDS_TO_END = 15
CHATS = "tune/tests/data/chats.jsonl"


def launched(ranks, *command):
    return ["mpirun", "-n", str(ranks), *command] if ranks > 1 else list(command)


def run(ranks, *command):
    return subprocess.run(launched(ranks, *command), check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


def ends_soon_with(command, *phrases, **options):
    start = time.monotonic()
    job = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_TO_END, check=False, **options)
    assert job.returncode != 0 and all(phrase in job.stderr for phrase in phrases), job
    print(f"a job ends {time.monotonic() - start:.1f} s after its start, with: {' … '.join(phrases)}")
    return job.stderr


def weights(folder, name="model.safetensors"):
    return load_file(folder / name)


def compare(what, ours, expected):
    assert ours.keys() == expected.keys()
    gap = max((ours[name] - tensor).abs().max().item() for name, tensor in expected.items())
    print(f"{what}: within {gap:.1e} of one process")
    assert gap <= 1e-5


def train_flags(scratch, middle, width=16):
    """104 samples are learnt, so an epoch has five batches, and the last is too small for three ranks."""
    digits = load_file("models/digits/data.safetensors")
    samples = {name: (tensor[:130] / 16 if tensor.dim() > 1 else tensor[:130]) for name, tensor in digits.items()}
    save_file(samples, scratch / "data")
    linear = [{"type": "linear", "in_features": i, "out_features": o} for i, o in ((64, width), (width, 10))]
    config = scratch / f"{len(middle)}-{width}.json"
    config.write_text(json.dumps({"layers": [linear[0], *middle, linear[1]]}))
    return ["--config", config, "--data", scratch / "data", "--batch-size", "25"]


def train_gives_one_process_answer_on_any_ranks(scratch):
    flags = train_flags(scratch, ["silu"])
    printed = {n: run(n, TRAIN, *flags, "--epochs=4", "--out", scratch / f"on-{n}") for n in (1, 2, 3)}
    for ranks in (2, 3):
        assert printed[ranks] == printed[1].replace("on-1", f"on-{ranks}"), "only rank 0 prints"
        compare(f"train on {ranks} ranks, 20 steps", weights(scratch / f"on-{ranks}"), weights(scratch / "on-1"))
    run(2, TRAIN, *flags, "--epochs=2", "--out", scratch / "moved")
    run(3, TRAIN, *flags, "--epochs=4", "--out", scratch / "moved", "--resume")
    compare("train on 2 ranks, resumed on 3", weights(scratch / "moved"), weights(scratch / "on-1"))


def ranks_of(job):
    """Open MPI's ranks on this machine are its launcher's children."""
    return subprocess.check_output(["pgrep", "--parent", str(job.pid)], text=True).split()


def a_killed_rank_ends_the_job_and_loses_nothing(scratch):
    flags = [*train_flags(scratch, [{"type": "BatchNorm1d", "num_features": 16}, "dropout"]), "--epochs=12"]
    run(3, TRAIN, *flags, "--out", scratch / "unbroken")
    saved = scratch / "killed/model.safetensors"
    for rank, more in ((2, []), (0, ["--resume"])):
        before = saved.exists() and saved.read_bytes()
        command = launched(3, TRAIN, *flags, "--out", saved.parent, *more)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            while (saved.exists() and saved.read_bytes()) == before:
                assert job.poll() is None
                time.sleep(0.005)
            ranks = ranks_of(job)
            os.kill(int(ranks[rank]), signal.SIGKILL)
            start = time.monotonic()
            assert job.wait(SECONDS_TO_END) != 0
        print(f"a job ends {time.monotonic() - start:.1f} s after one of its {len(ranks)} ranks is killed")
    assert "no epoch is left" not in run(3, TRAIN, *flags, "--out", saved.parent, "--resume")
    assert saved.read_bytes() == (scratch / "unbroken/model.safetensors").read_bytes()
    print("resumed, it ends with the bytes of an unbroken run")


def faults_end_the_job(scratch):
    ends_soon_with(launched(2, CHECKS, "fail"), "the last rank fails")
    ends_soon_with(launched(2, CHECKS, "panic"), "the last rank panics")
    ends_soon_with(launched(2, CHECKS, "detach"), "the loss depends on no variable")
    ends_soon_with(launched(3, CHECKS, "leave"), "rank 2 has reached the end of its work")
    narrow, wide = (["-n", "1", TRAIN, *train_flags(scratch, [], width), "--out", scratch / "odd"] for width in (8, 9))
    said = ends_soon_with(["mpirun", *narrow, ":", *wide], "the ranks differ", "out_features=8", "out_features=9")
    assert said.count("the ranks differ") == 1, "only rank 0 prints"
    # As under another MPI's launcher.
    ends_soon_with([TRAIN, "--out", scratch / "odd"], "launched as 2 ranks", env={**os.environ, "PMI_SIZE": "2"})


def tune_gives_one_process_answer(scratch):
    """In f32, so that saving doesn't round the weights, and with no dropout, whose masks are each rank's own."""
    model = write_model(scratch / "llama", {"model_type": "llama"}, byte_level_tokenizer(TEMPLATES["chatml"]))
    command = [TUNE, "train", model, CHATS, "--steps=10", "--lr=1e-4", "--validation-split=0.1", "--prompt=Hi"]
    cases = (
        ("model.safetensors", 2, ["--batch=3", "--accumulate=2", "--recompute"]),
        ("adapter_model.safetensors", 3, ["--batch=2", "--lora", "--lora-rank=2"]),
        ("adapter_model.safetensors", 2, ["--batch=2", "--lora", "--quantize=4", "--group-size=32"]),
    )
    for case, (file, ranks, flags) in enumerate(cases):
        folders = {n: scratch / f"tuned-{case}-{n}" for n in (1, ranks)}
        lines = [run(n, *command, *flags, "--out", folder).splitlines() for n, folder in folders.items()]
        assert len(lines[0]) == len(lines[1]), "only rank 0 prints"
        expected, ours = (metrics_of(folder) for folder in folders.values())
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)
        expected, ours = (weights(folder, file) for folder in folders.values())
        compare(f"candle-tune {' '.join(flags)} on {ranks} ranks, 10 steps", ours, expected)
    assert run(3, TUNE, "eval", model, CHATS, "--batch=5") == run(1, TUNE, "eval", model, CHATS, "--batch=5")


def metrics_of(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def a_signal_to_one_rank_stops_all_at_a_save(scratch):
    command = [TUNE, "train", "tune/tests/data/model", CHATS, "--lora", "--steps=24", "--batch=2", "--log-every=1"]
    run(2, *command, "--out", scratch / "whole")
    command += ["--resume", "--out", scratch / "stopped"]
    with subprocess.Popen(launched(2, *command), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        job.stdout.readline()
        os.kill(int(ranks_of(job)[1]), signal.SIGINT)
        assert "add --resume" in job.communicate(timeout=SECONDS_TO_END)[0]
    run(2, *command)
    for file in ("adapter_model.safetensors", "metrics.jsonl"):
        assert (scratch / "stopped" / file).read_bytes() == (scratch / "whole" / file).read_bytes()
    print("stopped and resumed on 2 ranks, candle-tune ends with the bytes of an unbroken run")


with tempfile.TemporaryDirectory() as name:
    train_gives_one_process_answer_on_any_ranks(Path(name))
    a_killed_rank_ends_the_job_and_loses_nothing(Path(name))
    faults_end_the_job(Path(name))
    tune_gives_one_process_answer(Path(name))
    a_signal_to_one_rank_stops_all_at_a_save(Path(name))
