"""All that we know about text: its language, its words and sentences, how it is said, and how it is scored."""

from plumbing.text.errors import aligned, benchmark_error_rate, error_rate
from plumbing.text.languages import SCRIPTS, guess_languages, language_code, script_of
from plumbing.text.pieces import UNSPACED, full_stop, has_words, sentences, size, speech, without_markup, words
from plumbing.text.readings import spoken

__all__ = [
    "SCRIPTS",
    "UNSPACED",
    "aligned",
    "benchmark_error_rate",
    "error_rate",
    "full_stop",
    "guess_languages",
    "has_words",
    "language_code",
    "script_of",
    "sentences",
    "size",
    "speech",
    "spoken",
    "without_markup",
    "words",
]
