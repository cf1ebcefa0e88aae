"""Write a CSV file in which a spreadsheet shows users' text, and does not run it."""

import pandas as pd


def spreadsheet(table: pd.DataFrame) -> str:
    """Without its index."""
    return table.map(_as_text).rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")


def _as_text(cell: object) -> object:
    """A space goes before what begins like a formula. Our own readers drop it again."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f" {cell}" if is_formula else cell
