"""LeRobot's table of tasks, which its own loader goes by."""

from typing import Any

from cosmos25.data.sources.captions import to_captions
from cosmos25.data.sources.file_tree import FileTree
from cosmos25.data.sources.tables import read_arrow
from cosmos25.storage.text_files import FormatError, parse_json_lines, read_text

TASKS_V2, TASKS_V3 = "meta/tasks.jsonl", "meta/tasks.parquet"
# GR00T datasets list an annotator's verdict among an episode's tasks.
VERDICTS = ("valid", "invalid")


class Tasks:
    def __init__(self, tree: FileTree) -> None:
        rows = []
        if tree.exists(TASKS_V3):
            rows = read_arrow(tree.local(TASKS_V3), TASKS_V3).to_pylist()
        elif tree.exists(TASKS_V2):
            rows = [row for _, row in parse_json_lines(read_text(tree.local(TASKS_V2), TASKS_V2), TASKS_V2)]
        # In v3 the text is the index of a pandas table, which has no name.
        texts = {str(row["task_index"]): row.get("task", row.get("__index_level_0__")) for row in rows}
        self._by_number = {number: to_captions(text, f"task {number}") for number, text in texts.items()}
        self._texts = {text for found in self._by_number.values() for text in found}

    def captions(self, tasks: Any, place: str) -> tuple[str, ...]:
        """`tasks` holds texts, or the numbers of tasks."""
        texts: list[str] = []
        for task in to_captions(tasks, place):
            is_number = task.isdecimal() and task not in self._texts and bool(self._by_number)
            if is_number and task not in self._by_number:
                raise FormatError(f"{place}: there is no task {task} in the table of tasks")
            texts += self._by_number[task] if is_number else [task]
        return tuple(text for text in dict.fromkeys(texts) if text not in VERDICTS)

    def disagree_with(self, captions: tuple[str, ...]) -> bool:
        """People reword the table of tasks, and leave the episodes' copies as they were."""
        return bool(self._texts) and not (captions and self._texts.issuperset(captions))
