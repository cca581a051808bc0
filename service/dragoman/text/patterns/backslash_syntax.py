"""Verbose patterns for LaTeX, Windows paths and string escapes, which all use the backslash."""

# The text inside a pair of braces, with up to two more levels of nesting: "a {b {c}}".
BRACE_CONTENT = r"(?: [^{}]++ | \{ (?: [^{}]++ | \{ [^{}]*+ \} )*+ \} )*+"
BRACE_GROUP = rf"\{{ {BRACE_CONTENT} \}}"
PATH_CHARACTER = r"[\w.~@+=%$*-]"

# Command and directory names whose first letter would otherwise be parsed as \n, \r or \t: the
# names in "\newline", "\rho" and "\temp".
_KNOWN_NAME = r"""(?: n (?: abla | ames? | e | eg | eq | etwork | ew[a-z]*+ | ode_modules
        | oindent | olimits | onumber | ormal[a-z]*+ | ot | otag | otes? | otin | u | ull )
    | r (?: [aeiou][a-z]++ | ho | m | brace | ceil | floor )
    | t (?: ables? | ableofcontents | an | anh | arget | asks? | au | emp | emplates? | ests?
        | ext(?!ra|en|er)[a-z]*+ | frac | heta | hanks | hemes? | ilde | imes | iny | itle | mp | o
        | oday | odo | ools? | op | ranslations? | rash | riangle[a-z]*+ | runk | t | tfamily )
    ) (?![a-z])"""
# A word whose first two letters can start an English word: "release", but not the "nline" of
# "\nline" or the "tfile" of "\tfile".
_PLAUSIBLE_NAME = r"(?: [nr][aeiou] | t[aeiouhrwy] ) [a-z]*+"
# An escape letter and a common word, which together look like a name: the "nand" of "\nand".
_ESCAPE_AND_WORD = r"""[nt] (?: a | all | an[dy]? | are | a[st] | i[fnst] | o[fnr] | one
    | us(?:e|ing) | you | your | with | was | will | has | here | error ) \b"""
# Matched after a backslash: a command or file name, as opposed to an escape followed by text. It is
# a name if it:
# - does not start with n, r or t: "\section"
# - is a known name: "\times"
# - is a plausible name with an argument or a file extension: "\note{a}", "\news.txt"
# - is a plausible name after a space, and not an escape and a common word: " \tower"
_NAME_START = rf"""(?! [nrt] ) \w | {_KNOWN_NAME}
    | {_PLAUSIBLE_NAME} (?: \{{ (?!\d*+\}}) | [\w-]{{0,40}}+ \.[a-z]{{1,4}} \b )
    | (?<= \ \\ ) (?! {_ESCAPE_AND_WORD} ) {_PLAUSIBLE_NAME}"""

# A line break or a tab, as a string literal spells it: the "\n" of "one\ntwo".
WHITESPACE_ESCAPE = rf"\\ (?! {_NAME_START} ) [nrt]"
# An escaped code point or special character: "\u2026", "\x1f", "\%", "\&".
CHARACTER_ESCAPE = (
    r"\\ (?: u[\da-fA-F]{4} | x[\da-fA-F]{2}(?![a-z]) | %(?![A-Za-z]) | [&$\#_@?{}] )"
)

# A command with its arguments, and any tie before it: "~\cite[p.~3]{knuth}".
LATEX_COMMAND = rf"""~? \\ [A-Za-z]++
    (?: \*? (?: \[ [^][]{{0,80}}+ \] ){{0,2}}+ (?: {BRACE_GROUP} )++ )?"""
# The opening of a command whose last argument is running text: "\textbf{", "\href{url}{".
LATEX_TEXT_COMMAND = r"""\\ (?: text (?: bf | it | sl | sc | sf | rm | up | normal ) | emph
    | underline | uline | enquote | mbox | caption | title | part | chapter | (?:sub){0,2} section
    | (?:sub)? paragraph | (?: href | textcolor ) \{ [^{}]*+ \} ) \*? \{"""

# Commands, single letters and non-letters: "2x + \pi", but not "5 and 6".
_FORMULA_WITHOUT_WORDS = r"(?: \\[A-Za-z]++ | [A-Za-z](?![A-Za-z]) | [^$A-Za-z] ){1,200}+"
# Display or inline math: "$$a^2$$", "\(x \to y\)", "\[a = b\]" or "$n$".
# Single dollar signs follow Pandoc's rule: no space inside either, and no digit after the second.
# In addition, a formula that starts like an amount must have no words and be more than a pair of
# numbers, which excludes "$5 or 6$". One that starts with a space needs an operator: "$ x = 1 $".
LATEX_MATH = rf"""\$\$ (?= [^$]{{0,400}}? [=^_\\] ) [^$]{{1,400}}+ \$\$
    | \\\( (?: [^\\] | \\[^()] ){{1,200}}+ \\\)
    | \\\[ (?= [^]]{{0,200}}? [=^_+] ) (?: [^\\] | \\[^][] ){{1,400}}+ \\\]
    | (?<![\w$]) \$ (?: (?= [A-Za-z\\(|[] | -[A-Za-z\\] ) [^$]{{1,200}}+ (?<![\s(])
        | (?= -?\.?\d ) (?! [\d.,-]++ [\ /+\u2013-]++ [\d.,]++ \$ ) {_FORMULA_WITHOUT_WORDS} (?<!\s)
        | (?= \ [A-Za-z\\] [^$]{{0,200}}? [=^_+\\] ) {_FORMULA_WITHOUT_WORDS} )
      \$ (?! \d | (?!(?:th|s)\b) \w )"""

# The start of a Windows path, which is one of:
# - a drive or a UNC prefix: "C:\", or the "\\" of "\\server"
# - a relative directory or a variable: "..\", "%APPDATA%\"
# - a backslash before two names: the first "\" of "\temp\new"
# - a directory before a name that is not a LaTeX command: the "src\" of "src\tests"
_PATH_ROOT = rf"""(?<!\w) [A-Za-z]:\\ | (?<![\w\\]) \\\\ (?=[\w?.])
    | (?<![\w.\\]) (?: \.\.? | %\w++% ) \\ (?! [nrt](?![a-z]) )
    | (?<![\w\\]) ~? \\ (?= [\w.-]{{2,40}}+ \\ (?: {_NAME_START} ) ) (?= {_NAME_START} )
    | (?<![\w\\]) \w++ (?: \\\\ (?=\w) | \\ (?! [A-Za-z]++ \*? [{{[] | u[\da-fA-F]{{4}} )
        (?= {_NAME_START} | {_PLAUSIBLE_NAME} \\ (?![nrtux]) \w ) )"""
# A root, directories of up to three words each, and a file name: "C:\Program Files\App\run.exe".
WINDOWS_PATH = rf"""(?: {_PATH_ROOT} )
    (?: {PATH_CHARACTER}++ (?: \ [\w.()-]++ ){{0,2}} \\ | \\ )*+ {PATH_CHARACTER}*"""
