"""Times whole commands, each in a process of its own."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path

from benchmarks.processes import measure_command

DETECTOR = "--detector=yolo-fastest-xl --resize=letterbox"
PHOTOS = f"{DETECTOR} --data=pennfudan"
DEFENDED = f"{DETECTOR} --defense=pretrained"
SCENES = "--data=simulated --split=train"
TRAINING = "--limit=32 --validations=1 --steps={}"
# Each command, with the value of `{}` in its small run and in its large one. Runs are
# written to PACKAGE-COMMAND-SIZE, where later commands read them.
COMMANDS: tuple[tuple[str, object, object], ...] = (
    (f"apm_tf detect {DEFENDED} --data=pennfudan --limit={{}}", 2, 74),
    (f"apm_tf detect {DEFENDED} --data=video:video.mp4 --limit={{}}", 10, 300),
    (f"apm_tf attack {PHOTOS} --attack=pgd:30 --limit={{}}", 2, 32),
    (f"apm_tf evaluate {SCENES} --attacks=clean,pgd:10 --limit={{}}", 50, 500),
    (f"apm_tf train {SCENES} --fill_steps=2 {TRAINING}", 2, 100),
    (f"apm_tf finetune {SCENES} {TRAINING}", 2, 100),
    (f"apm_tf patch {PHOTOS} --defenses=none --limit=16 --steps={{}}", 2, 100),
    ("apm_tf export --defense=pretrained {}", "", "--detector=yolo-fastest-xl"),
    ("apm_tf report apm_tf-evaluate-{}", 50, 500),
    (f"fusion_tf render {SCENES} --limit={{}}", 2, 100),
    (f"fusion_tf train {SCENES} {TRAINING}", 2, 100),
    (f"fusion_tf detect {SCENES} --model=fusion_tf-train-100 --limit={{}}", 2, 100),
    (f"fusion_tf attack {SCENES} --model=fusion_tf-train-100 --limit={{}}", 2, 32),
    (f"fusion_tf evaluate {SCENES} --models=fusion_tf-train-100 --limit={{}}", 2, 16),
    ("fusion_tf report fusion_tf-evaluate-{}", 2, 16),
)


def write_video(path: Path, frame_count: int = 300, frame_rate: int = 30) -> None:
    """Write Penn-Fudan's test images at 1280 x 720, each for one second."""
    from advdet.data.registry import TEST_SPLITS, load_dataset
    from advdet.data.video_io import VideoFrame, open_video_writer

    entries = load_dataset("pennfudan", TEST_SPLITS, ()).entries
    with open_video_writer(path, Fraction(frame_rate)) as write_frame:
        for index in range(frame_count):
            image = entries[index // frame_rate].load().image.resize((1280, 720))
            write_frame(VideoFrame(image=image, seconds=index / frame_rate))


def benchmark_commands() -> None:
    print("Whole commands: the size, seconds and peak MB, small and then large")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # In another process, so that its memory is not counted in the commands' peaks.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            executor.submit(write_video, directory / "video.mp4").result()
        usage = measure_command("apm_tf evaluate --help", directory)
        print(f"  apm_tf evaluate --help: {usage.wall_seconds:.2f}")
        for command, *sizes in COMMANDS:
            print(f"  {command}")
            for size in sizes:
                run_name = "-".join([*command.split()[:2], str(size)])
                usage = measure_command(f"{command.format(size)} --out={run_name}", directory)
                print(
                    f"    {size}: {usage.wall_seconds:.1f}, {usage.peak_megabytes:.0f}", flush=True
                )
