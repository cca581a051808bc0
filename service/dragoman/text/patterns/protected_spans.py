"""The patterns of protected spans, which are hidden from the model and copied to the output.

Each pattern starts only at the start of a run, or looks ahead only a bounded distance, so that a
search takes linear time.
"""

import regex

from dragoman.text.linguistics.unspaced_scripts import UNSPACED_SCRIPTS
from dragoman.text.patterns.backslash_syntax import (
    BRACE_GROUP,
    CHARACTER_ESCAPE,
    LATEX_COMMAND,
    LATEX_MATH,
    PATH_CHARACTER,
    WHITESPACE_ESCAPE,
    WINDOWS_PATH,
)
from dragoman.text.patterns.version_numbers import VERSION_NUMBER

# A tag's attribute, with the whitespace before it: ` href="x"`, ` id=a`, ` download`.
_ATTRIBUTE = r"""\s++ [\w:.@-]++
    (?: \s*+ = \s*+ (?: \\?"[^"<]*+" | \\?'[^'<]*+' | [^\s"'<>]++ ) )?"""
# A tag or a comment: "<b>", "</a>", "<img src=x/>", "<!-- note -->". A tag with attributes needs an
# equals sign, as "<5 and b>" is more likely prose.
MARKUP_TAG = (
    rf"""</? \w[\w:.-]*+ (?: (?=[^<>=]*+=) (?: {_ATTRIBUTE} )++ )? \s*+ /?> | <!-- [^<]*? -->"""
)
# An unnumbered printf conversion: "%s", "%-5.2f", "%lld", "%@". After a digit, where "%" usually
# means percent, only "%s" and "%d" count.
PRINTF_SPECIFIER = r"""(?: (?<!\d) | (?=%[sd]\b) ) % [-+\#0,]{0,3} (?: \d{1,3} | \* )?
    (?: \. (?: \d{1,3} | \* ) )? (?: hh? | ll? | [zLjt] )? [diouxXeEfFgGcsprq@]"""
# One or more footnote references: "[1][2]", "[^3]".
FOOTNOTE_REFERENCE = r"(?: \[ \^?\d{1,3} \] )++"
# A format specifier that takes its argument by position, so its order matters: "%d", "{}", "{:>8}".
UNNUMBERED_FORMAT_SPECIFIER = regex.compile(
    rf"{PRINTF_SPECIFIER} | \{{ (?: [:!][^{{}}]*+ )? \}}", regex.VERBOSE
)
PICTOGRAPH_CHARACTERS = r"\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\ufffd"
# A keycap or a pictograph with all its modifiers and joined characters, such as "👍🏽", or an
# emoticon that is a whole word: ":-)", "<3".
EMOJI = rf"""(?: [\#*0-9]\ufe0f?\u20e3 | [{PICTOGRAPH_CHARACTERS}] )
    [{PICTOGRAPH_CHARACTERS}\u200d\ufe0e\ufe0f\U000e0020-\U000e007f]*+
    | (?<!\S) (?: [:;]-?[()DP] | <3 ) (?![^\s.,!])"""

# Leaves the sentence's punctuation out of a match: the last period of "See www.a.org."
_NO_TRAILING_PUNCTUATION = r"""(?<! [.,;:!?'\u2019»*] )"""
# The rest of a URL, in which brackets must be balanced: "example.org/a_(b)?c=1".
_ADDRESS = rf"""(?: [^\s<>"“”()[\]\\] | \( [^\s()]*+ \) | \[ [^\s[\]]*+ \] )+
    {_NO_TRAILING_PUNCTUATION}"""
# One strftime directive: "%Y", "%-d", "%:z".
_DATE_DIRECTIVE = r"% [-_0^:]? [EO]? [A-Za-rt-z]"
# Several directives, of which one is not also a printf conversion: "%d.%m.%Y", but not "%d/%d".
_STRFTIME = rf"""(?= (?: %[a-z] [-/.,:\ ]{{0,2}} ){{0,2}} % [-_0^]? [ABDHIMSTYZabmy] )
    {_DATE_DIRECTIVE} (?: (?: [-/.,:]?\ ? | [Th] ) {_DATE_DIRECTIVE} )++ Z? (?![A-Za-z])"""
# One field of a date pattern of Qt, Java or ICU: "yyyy", "MM".
_DATE_FIELD = (
    r"(?: yyyy | YYYY | yy | YY | M{1,4} | d{1,4} | DD? | HH? | hh? | mm | ss | zzz | SSS )"
)
# Such a pattern without spaces: "yyyy-MM-dd", "hh:mm:ss".
_DATE_PATTERN = rf"""(?=[yYMdDHhm]) (?<![\w/.:-]) (?= \S{{0,6}}? (?: yy | YY | MM | :mm | :ss ) )
    {_DATE_FIELD} (?: (?: [-/.:T] | 'T' ) {_DATE_FIELD} ){{1,6}}+ (?!\w)"""
# One that may have spaces, and so counts only as a whole string: "MMM d, yyyy", "h:mm AP".
_DATE_STRING = rf"""^ (?= .{{0,30}}? (?: yy | YY | MM | :mm ) ) (?: E{{3,4}} | {_DATE_FIELD} )
    (?: [-/.,:\ ]{{1,2}} (?: {_DATE_FIELD} | AP | ap | [aA] ) ){{1,8}} $"""

# At any offset, the first of these that matches wins. The keys are only documentation.
PATTERNS_BY_SPAN_TYPE = {
    # Inline code, "`make test`", or inline objects, which the markup parser renders as U+FFFC.
    "code": r"(?<![\w`]) `++ [^`]++ `++ (?!\w) | \ufffc++",
    # "https://example.org/a", "www.example.org", "mailto:jo@example.org".
    "URL": rf"(?<!\w) (?i: [a-z][a-z0-9+]{{1,15}}:// | www\. | mailto: ) {_ADDRESS}",
    # "jo.o'neil+a@example.co.uk".
    "e-mail": r"(?<!\w) \w[\w.+%'-]{0,63}+ @ [\w-]++ (?: \.[\w-]++ )++",
    # A handle or a hashtag: "@jo_1", "@scope/package", "#day", but not "#1".
    "mention": r"(?<![\w&]) [@\#] (?: \pL | \d++\pL ) \w*+ (?: /[\w-]++ )?",
    "Windows path": rf"{WINDOWS_PATH} {_NO_TRAILING_PUNCTUATION}",
    "date format": rf"(?=%) {_STRFTIME} | {_DATE_PATTERN}",
    # Numbered, named and plain conversions, and variables: "%1$s", "%(name)s", "%PATH%", "%.2f",
    # "%%", and Qt's "%1".
    "printf": rf"""% (?: \d\$ | \(\w++\) ) [-+\#0-9.,]{{0,8}} (?: [tT][a-zA-Z]\b | l?l? [a-zA-Z@] )
        | %[A-Za-z]\w++% | {PRINTF_SPECIFIER} | %% | (?<!\d) %L?\d++""",
    # Any other letters after a percent sign: "%Y", "%-d", "%Ln".
    "strftime or Qt": r"(?<!\d) % [-_^:]? [A-Za-z]++",
    "math": rf"(?=[$\\]) (?: {LATEX_MATH} )",
    # Template syntax: "{name}", "${HOME}", "$HOME", "[[Page]]", "<%= a %>", "<?php echo $a ?>".
    "braces": rf"""[$\#%]? {BRACE_GROUP} | \$[A-Za-z_]\w*+ | \[\[ [^][]*+ \]\]
        | <% (?: (?!<%) . ){{0,400}}? %> | <\? (?: (?!<\?) . ){{0,400}}? \?> | <[%?] [^<>]*+ >""",
    # A tag, a model's control token or an entity: "<unk>", "<|endoftext|>", ">>fr<<", "[UNK]",
    # "&amp;".
    "special token": rf"""{MARKUP_TAG} | <\| \w++ \|> | >>\w++<< | \[ !? [A-Z_]{{3,}}+ \d*+ \]
        | &\#?\w++;""",
    "footnote": FOOTNOTE_REFERENCE,
    # "[b]", "[/url]", "[color=red]".
    "BBCode": r"\[ /? (?: [bisu] | url | img | code | color | size | quote ) (?: =[^][]*+ )? \]",
    # ":count", ":smile:".
    "symbol or shortcode": r"(?<![^\s(]) :[a-z][a-z_]++ (?: :(?!\w) )?",
    # A backslash escape, a LaTeX command or an ANSI terminal sequence: "\u2026", "\ref{a}".
    "escape": rf"""(?=[~\\]) (?: {WHITESPACE_ESCAPE} | {CHARACTER_ESCAPE} | {LATEX_COMMAND} )
        | \x1b\[ [\d;]*+ [A-Za-z]""",
    # A Unix path that has a root or two slashes: "/usr/bin", "~/notes.txt", "src/main/app", but not
    # "and/or" or "him/her/them".
    "path": rf"""(?<![\w/<.]) (?: ~ | \.\.? )? /\.?\w (?: {PATH_CHARACTER} | / )*
          {_NO_TRAILING_PUNCTUATION}
        | (?<![\w/.-]) (?! (?i: yes | s?he | hi[ms] | her ) / ) [\w.-]++ / [\w.-]++ /
          (?: {PATH_CHARACTER} | / )* {_NO_TRAILING_PUNCTUATION}""",
    # A name with a lowercase extension or domain: "config.yaml", ".gitignore", "os.getcwd()",
    # "example.org:8080/a".
    "file or host": rf"""(?<![\w./-]) (?: \w[\w/-]*+ )? (?: \.[\w-]++ ){{0,8}}
        \. [a-z][a-z0-9]++ (?!\w) (?: \(\) | :\d++ )? (?: /{_ADDRESS} )?""",
    # A name with an underscore, a call or a command-line option: "max_length", "print()",
    # "--dry-run", "-v".
    "identifier": r"""(?<!\w) (?: [^\W_]*+ _++ \w++ (?:\(\))? | \w++\(\) )
        | (?<![\w-]) --[a-z][\w-]*+ (?: =\S+(?<![.,]) )? | (?<!\S) -[a-zA-Z] (?![^\s.,])""",
    "version": VERSION_NUMBER,
    # An international or North American number: "+44 20 7946 0958", "(555) 123-4567".
    "telephone": r"""(?<![\w+]) \+\d [\d\ ().-]{5,20} \d
        | (?<![\w-]) (?: \(\d{3}\)\ ? | \d{3}[.-] ) \d{3}[.-]\d{4} \b""",
    # Three or more groups of digits, an uppercase code with three digits in a row, or a hexadecimal
    # id: "2027-01-04", "48213-B", "3f9a0c1e".
    "reference": r"""(?<![\w-]) (?: \d++ (?: -\d++ ){2,}+
        | (?= [A-Z\d-]{0,40} \d{3} ) (?= [\d-]*+ [A-Z] ) [A-Z\d]++ (?: -[A-Z\d]++ )*+
        | (?= [a-f-]*+ \d ) (?= [\d-]*+ [a-f] ) (?:0x)? [\da-f][\da-f-]{6,}+ ) (?!\w)""",
    # 80 or more characters without a space, such as Base64 data.
    "long run": rf"""[^\s<>{UNSPACED_SCRIPTS}]{{80,}}?
        (?= [.,;:!?]? (?: [\s<>{UNSPACED_SCRIPTS}] | $ ) )""",
}
# Skips a run of plain words and short numbers, in which no protected span can start: "It rose in
# 2012, (he said)". This saves most of the search time.
_SKIP_PLAIN_WORDS = r"""(?<!\S)
    (?: (?: ["(]? [A-Za-z] [A-Za-z']{0,30}+ (?: -[A-Za-z]{1,20}+ )? | [0-9]{1,4}+ )
    [,.:;!?)"]{0,3}+ (?: \ | $ ) )++ (*SKIP) (*FAIL)"""
_ALTERNATIVES = [_DATE_STRING, _SKIP_PLAIN_WORDS, EMOJI, *PATTERNS_BY_SPAN_TYPE.values()]
PROTECTED_SPAN_PATTERN = regex.compile(" | ".join(_ALTERNATIVES), regex.VERBOSE)
