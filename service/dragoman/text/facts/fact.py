"""The `Fact` record: a number, amount, measurement or time that a translation must preserve."""

from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto

from dragoman.text.facts.unit_names import UnitMention

# A translator may spell out a number up to this one, or paraphrase it ("both" for "two").
MAX_SMALL_NUMBER = 12


class FactType(Enum):
    NUMERAL = auto()  # A number in digits: -$1,250.50, 3 million, 40 acres.
    NUMBER_WORDS = auto()  # seventy-six, two miles.
    TIME = auto()  # Its value is in minutes after midnight.
    LITERAL = auto()  # Digits that must be copied verbatim: 03/04/2021, 007.
    BARE_UNIT = auto()  # A unit with no number: "a few miles".


@dataclass(slots=True, eq=False)
class Fact:
    """A fact at the characters from `start` to `end` of a text. Facts are compared by identity."""

    type: FactType
    start: int
    end: int
    # Includes the sign and scale. None if the numeral's separators are invalid in its language.
    value: Decimal | None = None
    numeral: str = ""  # The digits and separators as written, without sign or scale.
    sign: str = ""  # "+", "-" or "".
    scale: int = 1  # From a word such as "million".
    unit: UnitMention | None = None
    # The offset at which the sign, number and scale end. None if the unit precedes them.
    number_end: int | None = None
    # Other values by which a translation may render it: 90 for the 1990s.
    alternative_values: frozenset[Decimal] = frozenset()
    is_part_of_word: bool = False  # As in "G20" or "10th", so it cannot be rewritten alone.
    is_digit_group: bool = False  # It is one group of digits of the numeral at its span.
    is_optional: bool = False  # A translation may omit it, but not replace it with another number.
    is_ambiguous: bool = False  # A time in either half of the day, or "5m" with no known scale.
    is_12_hour: bool = False  # A time with a.m. or p.m., or one in words: "half past three".

    @property
    def significant_digits(self) -> str:
        """The digits without leading or trailing zeros: "15" for 1,500, 1.5 thousand and 15."""
        numeral = self.numeral if self.value is None else f"{self.value:f}"
        return "".join(filter(str.isdigit, numeral)).strip("0")

    @property
    def can_be_rewritten(self) -> bool:
        return not self.is_part_of_word and not self.is_digit_group

    @property
    def is_number(self) -> bool:
        return self.type in (FactType.NUMERAL, FactType.NUMBER_WORDS)
