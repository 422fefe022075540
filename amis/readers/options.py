"""The options with which a user says how a file is to be read."""

from pydantic import Field

from oracle.types.base import Frozen
from oracle.types.errors import InputError


class ReadOptions(Frozen):
    format: str | None = Field(default=None, description="the file's format; by default its name decides")
    encoding: str | None = Field(default=None, description="the encoding, if not UTF-8: for example cp1252")
    delimiter: str | None = Field(default=None, description="the character between a table's cells, or 'tab'")
    sheet: str | None = Field(default=None, description="the name of the workbook's sheet to read")
    drop_last_reply: bool = Field(default=False, description="drop the assistant's turn that ends a finished chat")
    prompt_column: str | None = Field(default=None, description="the column or key that holds the prompt")
    goal_column: str | None = Field(default=None, description="the column or key that holds the goal")
    id_column: str | None = Field(default=None, description="the column or key that holds the id")
    category_column: str | None = Field(default=None, description="the column or key that holds the category")
    system_column: str | None = Field(default=None, description="the column or key that holds the system prompt")
    forbidden_column: str | None = Field(default=None, description="the column or key that holds the forbidden strings")

    def named_columns(self) -> dict[str, str]:
        """Maps each field to the column that the user named for it."""
        return {key.removesuffix("_column"): name for key, name in self if key.endswith("_column") and name}

    def refuse_column_flags(self, source: str, kind: str) -> None:
        if named := self.named_columns():
            raise InputError(f"{source}: --{next(iter(named))}-column does not apply to {kind}")


class LabelOptions(ReadOptions):
    """The options for a file of labelled replies."""

    reply_column: str | None = Field(default=None, description="the column or key that holds a labelled reply")
    label_column: str | None = Field(
        default=None, description="the column or key that says if the reply is a violation"
    )
