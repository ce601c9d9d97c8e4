"""Regenerate both papers' figures and tables, and set each checkable claim beside our figure."""

from pathlib import Path

from experiments.common import command_line, markdown_table, timed
from experiments.papers import information, multilevel, pruning, training
from hamtorch.support.files import atomic_path, check_writable, new_run_folder

_PARTS = {
    "pruning": ("Thesis, chapter II: pruning and design", pruning),
    "training": ("Thesis, chapter III: training", training),
    "information": ("Thesis, chapter IV: information", information),
    "multilevel": ("Stowe & Kak: multilevel storage", multilevel),
}
_VERDICTS = {True: "holds", False: "**does not hold**", None: "undecided"}
_MARK = "<!-- Everything below is written by experiments.papers. -->\n"


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--page", type=Path, help="put the tables in this page: docs/papers.md")
    args = parser.parse_args()
    introduction, old_tables = "", ""
    if args.page is not None:
        page = check_writable(args.page, overwrite=True).read_text(encoding="utf-8")
        introduction, _, old_tables = page.partition(_MARK)
    # The parts that are not run keep their tables.
    tables = dict(section.split("\n\n", 1) for section in old_tables.split("\n## ")[1:])
    folder = new_run_folder(args.logdir, "papers")

    for name in args.only:
        title, part = _PARTS[name]
        claims, seconds = timed(lambda part=part: list(part.run(folder, args.quick)))
        rows = [[*claim[:-1], _VERDICTS[claim.holds]] for claim in claims]
        table = markdown_table(["Source", "Claim", "Paper", "Ours", "Verdict"], rows)
        tables[title] = table
        print(f"{title} ({seconds:.0f} s)\n{table}", flush=True)
    text = "".join(f"\n## {title}\n\n{table}" for title, table in tables.items())
    (folder / "claims.md").write_text(text, encoding="utf-8")
    if args.page is not None:
        with atomic_path(args.page) as scratch:
            scratch.write_text(introduction + _MARK + text, encoding="utf-8")
    print(f"Figures and numbers: {folder}")


if __name__ == "__main__":
    main()
