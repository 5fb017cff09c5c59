"""A run's data: read and split at the start, recognised on resuming, and drawn from even when a clip goes bad."""

import hashlib
import itertools
import json
import math
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

from augment import harden
from plumbing.data import Example, Pool, Recording, split
from plumbing.files import DEMO, UserError, atomic, check_audio, file_digest
from plumbing.lists import (
    LONGEST_CLIP,
    SHORTEST_CLIP,
    Listing,
    Unreadable,
    has_bare_clips,
    read_examples,
    read_recordings,
    read_texts,
)
from plumbing.options import Options, require
from plumbing.text import guess_languages

MISSING_SHARE = 0.01  # of a run's rows may go missing, and it is still the same data
COSYVOICE_PROMPT = 30  # seconds: the most that its speech tokeniser reads


@dataclass
class TrainingData:
    options: Options
    listing: Listing
    pool: Pool
    validation: list[Example]
    lost: set[Path] = field(default_factory=set)  # clips of a resumed run that its list no longer gives
    skipped: dict[str, str] = field(default_factory=dict)  # the clips that were found unusable, and why

    @property
    def fingerprint(self) -> str:
        """Of the texts and lengths on each side of the split, wherever the files are."""
        digest = hashlib.sha256()
        prompts = itertools.chain(self.pool.prompts, (example.prompt for example in self.validation))
        texts = itertools.chain(*self.pool.targets.values(), (example.text for example in self.validation))
        for line in itertools.chain((f"{prompt.seconds:.2f} {prompt.text}" for prompt in prompts), texts):
            digest.update(f"{line}\n".encode())
        return digest.hexdigest()

    @property
    def languages(self) -> set[str]:
        return {example.language for example in self.validation} | self.pool.targets.keys()

    def usable(self, clip: Recording) -> bool:
        try:
            require(clip.audio not in self.lost, f"{clip.audio} is damaged or gone")
            too_long = self.options.backbone == "cosyvoice3" and clip.seconds > COSYVOICE_PROMPT
            require(not too_long, f"{clip.audio} is over {COSYVOICE_PROMPT} s, too long for CosyVoice 3")
            check_audio(clip.audio, SHORTEST_CLIP, LONGEST_CLIP)
        except UserError as error:
            self.skipped[str(clip.audio)] = str(error)
            return False
        return True

    def draw(self, rng: random.Random) -> Example:
        for _ in range(100):
            example = self.pool.draw(rng, self.options.hard_share)
            if self.usable(example.prompt):
                return example
        raise UserError(f"hardly a clip can be read: {self.skipped[str(example.prompt.audio)]}; mend that and --resume")

    def validation_rows(self) -> list[Example]:
        """Those that can be used now, with their share of hard texts."""
        share, rows = self.options.valid_hard_share, []
        usable = {clip: self.usable(clip) for clip in {example.prompt for example in self.validation}}
        for i, example in enumerate(self.validation):
            if math.floor((i + 1) * share) > math.floor(i * share):  # evenly spaced
                example = replace(example, text=harden(example.text, example.language, random.Random(i)))
            if usable[example.prompt]:
                rows.append(example)
        if not rows:
            raise UserError(f"no validation row can be used: {self.skipped[str(self.validation[0].prompt.audio)]}")
        return rows

    def save(self, path: Path) -> None:
        rows = [[clip.audio.name, *identity(clip)] for clip in self.listing.recordings]
        with atomic(path) as partial:
            partial.write_text(json.dumps({"recordings": rows, "texts": self.listing.texts}))


def identity(clip: Recording) -> tuple[str, str, float, str]:
    return clip.text, clip.language, clip.seconds, clip.checksum or file_digest(clip.audio)


def read_listing(options: Options, unreadable: Unreadable | None, reads_transcript: bool) -> Listing:
    bundled = DEMO / (options.lists or "")
    texts = options.texts or (bundled / "texts.txt" if options.lists else None)
    if options.data and texts and not reads_transcript:  # the demo says English, in a voice of any language
        bare = any(map(has_bare_clips, options.data))
        voices = read_recordings(options.data, None, "en", transcripts=not bare)
        targets = read_texts(texts, unreadable)
        require(guess_languages(targets.texts)[0] == "en", f"the demo says only English; check {texts}")
        recordings = [replace(recording, language="en") for recording in voices.recordings]
        return Listing(recordings, targets.texts, voices.problems + targets.problems)
    language = options.language if options.data or options.texts else "en"
    return read_recordings(options.data or [bundled / "train.csv"], unreadable, language, texts, options.former)


def split_listing(options: Options, listing: Listing) -> TrainingData:
    require(listing.recordings, "no row of --data is usable")
    given = None
    if not options.data:
        given = read_examples(DEMO / (options.lists or "") / "valid.lst", language="en")[: options.valid_size]
    size, seconds = options.valid_size, options.max_seconds
    pool, validation = split(listing.recordings, listing.texts, size, given, seconds, options.former)
    return TrainingData(options, listing, pool, validation)


def resume_data(options: Options, listing: Listing, path: Path) -> TrainingData:
    """The rows that `path` has stored, at their present places. A few may have been damaged or removed since."""
    other = f"--data is not what {options.out} was started with"
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged; delete it to resume with the list as it is now") from error
    present = {identity(clip): clip for clip in listing.recordings}
    known = {tuple(row[1:]) for row in stored["recordings"]}
    for key, clip in present.items():
        if key not in known:
            try:
                check_audio(clip.audio, SHORTEST_CLIP, LONGEST_CLIP)
            except UserError:
                continue
            raise UserError(f"{other}: {clip.audio} is new, or has other audio, text or language")
    texts, known_texts = set(listing.texts), set(stored["texts"])
    missing, allowed = len(known - present.keys()), max(1, MISSING_SHARE * len(known))
    require(missing <= allowed, f"{other}: {missing:,} of its {len(known):,} rows are missing or damaged")
    require(texts <= known_texts and len(known_texts - texts) <= missing, f"{other}: the target texts differ")

    recordings, lost = [], set()
    for name, text, language, seconds, digest in stored["recordings"]:
        if (text, language, seconds, digest) in present:
            recordings.append(present[text, language, seconds, digest])
        else:  # it keeps its place, so that the split and the other draws stay as they were
            recordings.append(Recording(Path(name), text, language, seconds))
            lost.add(Path(name))
    return replace(split_listing(options, Listing(recordings, stored["texts"])), lost=lost)
