"""Tell from a name whether it is a path, and what format its file has."""

import re
from pathlib import Path

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
DOCUMENT = "document"  # source code or markup, which is one row
LFS_POINTER = "version https://git-lfs.github.com/spec/"  # opens the file that git leaves in place of a large one

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".parquet": "parquet",
    ".xlsx": "workbook",
}
# A fixed list, since a library's would change a folder's rows with its version, and has private keys in it.
_DOCUMENT_ENDINGS = re.compile(
    r"""\.(md|markdown|mdx|qmd|rmd|rst|adoc|org|tex|bib|typ|html?|xml|xslt?|css|scss|sass|less|jinja2?|j2|erb|hbs
    |py|pyi|pyx|pxd|smk|mojo|r|jl|m|mm|sas|stan|c|h|cc|cpp|cxx|hh|hpp|hxx|inl|ipp|cu|cuh|hip|cl|metal|glsl|hlsl|wgsl
    |rs|go|zig|d|nim|odin|swift|dart|java|kts?|scala|sbt|groovy|gradle|clj[cs]?|cs|fs[ix]?|vb|razor|cshtml|xaml
    |[cm]?js|[cm]?ts|[jt]sx|vue|svelte|astro|coffee|elm|php|rb|rake|cr|p[lm]|raku|lua|tcl|gd|ex|exs|erl|hrl|gleam
    |l?hs|mli?|lisp|el|scm|rkt|lean|agda|idr|thy|f|for|f90|f95|f03|f08|pas|ad[abs]|cob|cbl|abap|asm|s|ll|mlir|td|wat
    |v|svh?|vhdl?|ino|sol|move|sql|graphql|proto|thrift|sh|bash|zsh|fish|ps1|psm1|bat|cmd|awk|vim
    |cmake|mk|bzl|bazel|nix|tf|hcl|ya?ml|toml|ini|cfg|diff|patch)""",
    re.IGNORECASE | re.VERBOSE,
)
_DOCUMENT_NAMES = ("cmakelists.txt", "dockerfile", "gemfile", "justfile", "makefile", "rakefile", "snakefile")
KNOWN_FORMATS = (
    f"Data files end in {', '.join(_FORMATS)}, or as source code and Markdown do. All but .parquet and .xlsx may add "
    f"one of {', '.join(COMPRESSIONS)}"
)


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def data_format(path: Path) -> str | None:
    plain = uncompressed_name(path)
    if _DOCUMENT_ENDINGS.fullmatch(plain.suffix) or plain.name.lower() in _DOCUMENT_NAMES:
        return DOCUMENT
    kind = _FORMATS.get(plain.suffix.lower())
    return None if kind in ("parquet", "workbook") and plain != path else kind


def is_local(name: str) -> bool:
    """Return whether the name is meant as a path and not as a Hub id, even if there is no such path."""
    path = Path(name).expanduser()
    kind = data_format(path)
    has_ending = kind is not None and (kind != DOCUMENT or "/" not in name)  # the Hub has names like org/three.js
    return path.exists() or looks_like_path(name) or is_pattern(name) or has_ending


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name))


def looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.partition("@")[0].count("/") > 1
