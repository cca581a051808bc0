"""The verbose pattern for version numbers.

A protected number is not localized, so a bare `d.d` matches only with evidence that it is a
version or a section number, and not a decimal or a number with a thousands separator.
"""

# A word that introduces a version or a section number: "version", "Fig.", "Kapitel", "§".
_KEYWORD = r"""(?i: versions? | versión | versione | ver\. | v\. | releases? | revision | rev\.
    | firmware | kernel | (?:sub)?sections? | chapters? | articles? | clause | paragraph | appendix
    | figure | fig\. | table | abschnitt | kapitel | artikel | abbildung | tabelle | §\ ? ) :?"""
# A listed product, or a name with an inner capital, such as "macOS", that is not a unit.
_PRODUCT = r"""(?: Android | Angular | Apache | API | Bash | Blender | Bluetooth | Chrome | Chromium
    | Clang | CSS | CUDA | Debian | Django | Docker | Drupal | Excel | Explorer | Fedora | Firefox
    | Flask | Flutter | GCC | Git | GNOME | Go | GPL | Gradle | GTK | HDMI | HTML | HTTP | Java
    | JDK | Kotlin | Kubernetes | Laravel | Linux | LLVM | Lua | \.?NET | Nginx | Node(?:\.js)?
    | OAuth | ODF | Office | OS(?:\ X)? | PDF | Perl | PHP | Postgres | Python | Qt | Rails
    | React | Redis | Ruby | Rust | Safari | Scala | SAML | SDK | SQLite | SSL | Swift
    | Thunderbird | TLS | Ubuntu | Unicode | USB | Vue | WCAG | Web | Windows | Xcode | XML
    | (?! pH | kWh? | Mc | PhD ) \p{Lu}{0,3} \p{Ll}{1,12} \p{Lu} \pL{1,12} )"""
# A capitalized word that usually precedes a decimal: "Total", "Nasdaq", "Monday".
_AMOUNT_LABEL = r"""(?: (?:Sub)?[Tt]otal | Amount | Average | Balance | Cost | Dow | Euros? | Fee
    | Index | Magnitude | Nasdaq | Price | Rate | Rating | Rs | Score | Sum | Tax | Value
    | \pL+day | \pL+tag | Mittwoch )"""
# Any other capitalized word, which may be an unlisted product: "Foobar".
_NAME = rf"(?! {_AMOUNT_LABEL} \ ) \p{{Lu}} \p{{Ll}}{{2,20}}"
_TWO_PARTS = r"\d++ \. \d++"
# The list items between a keyword and a number: the "2.1, 2.2 and " of "sections 2.1, 2.2 and 2.3".
_EARLIER_ITEMS = r"(?: \d+ \. \d+ (?: , | \ (?: and | or | to | und | oder | bis ) ) \ ){0,3}"
# Rejects a number that may have one thousands separator: "2.100".
_NOT_THOUSANDS = r"(?! \d{1,3} \. \d{3} (?!\d) )"
# Rejects a number before a unit: "3.5%", "3.5 million", "3.5 GB".
_NO_UNIT = r"""(?! \ ?(?: % | [$€£] | (?: [mb]illion | per(?:cent)? | times | points
    | dollars | euros | [kmc]?[glm] | [KMGT]B | Uhr ) \b ) )"""
# Requires punctuation, the end of the text or a function word next: "2.1 first", not "2.1 goals".
_CLAUSE_BOUNDARY = r"""(?= [.,;:!?)]? $ | [.,;:!?)]\s
    | \ (?: and | or | for | is | was | has | on | now | first | today ) \b )"""
# Requires a phrase about a release next: "2.1 was released", "2.1 or later".
_RELEASE_PHRASE = r"""(?= \ (?: is\ (?:out|here|available) | (?: was\ | has\ been\ )? released
    | adds | fixes | introduces | requires | supports | or\ (?:later|newer) | beta | LTS ) \b )"""
# A number with several thousands separators: "1.250.000". One with four groups must end in ".000",
# so that an IP address is not included.
_THOUSANDS = r"[1-9]\d{0,2} (?: (?:\.\d{3}){2} | (?:\.\d{3}){2,3} \.000 ) (?! \.?\d )"

# One of these, with an optional suffix such as "-rc1" or "b":
# - a number after "v": "v2.0"
# - a number after a keyword: "Section 4.2"
# - a number with three or more parts: "1.2.x", "192.168.0.1"
# - two parts after a product: "Python 3.10"
# - two parts after a name in mid-sentence, at the end of a clause: "install Foobar 2.1 first"
# - two parts between a name and a release phrase: "Foobar 2.1 was released"
VERSION_NUMBER = rf"""(?<![\w.]) (?: v\d++ (?:\.\d++)++
    | (?=\d++\.[\dx]) (?:
        (?<= (?<!\w) {_KEYWORD} \ {_EARLIER_ITEMS} ) \d++ (?:\.(?:\d++|x\b))++ {_NO_UNIT}
        | (?! {_THOUSANDS} ) \d++ (?:\.(?:\d++|x\b)){{2,}}+
        | {_NOT_THOUSANDS} (?:
            (?<= (?<!\w) {_PRODUCT} \ ) {_TWO_PARTS} {_NO_UNIT}
            | (?<= \b \p{{Ll}}++ \ {_NAME} \ ) {_TWO_PARTS} {_CLAUSE_BOUNDARY}
            | (?<= \b {_NAME} \ ) {_TWO_PARTS} {_RELEASE_PHRASE} ) ) )
    (?: [-+]? (?:rc|alpha|beta|dev|post|\d) [\w.]*\b | [a-z]\b )?"""
