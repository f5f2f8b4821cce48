"""Synthesize the clips of the task ``whisper``: python -m tests.benchmarks.compress_speech wiki.test.raw FOLDER

The program ``flite`` reads sentences of the text in four voices. Whisper pads each clip to 30 seconds, so a clip has
several sentences.
"""

import argparse
import subprocess
from pathlib import Path

from tests.benchmarks.compress_tasks import pieces, plain_sentences, spread

CLIPS = 32
SENTENCES_IN_A_CLIP = 3
VOICES = ("slt", "rms", "awb", "kal16")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    chosen = spread(plain_sentences(options.text), CLIPS * SENTENCES_IN_A_CLIP)
    for number, part in enumerate(pieces(chosen, SENTENCES_IN_A_CLIP)):
        text, voice = options.folder / f"{number:02}.txt", VOICES[number % len(VOICES)]
        text.write_text(" ".join(part) + "\n", encoding="utf-8")
        subprocess.run(["flite", "-voice", voice, "-f", text, "-o", text.with_suffix(".wav")], check=True)
