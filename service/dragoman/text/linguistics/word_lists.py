"""Word lists for sentence splitting, emoji classification and word alignment.

The dictionaries are keyed by language code. All words are in lowercase, except the German nouns.
"""


def _parse_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Abbreviations that precede the word they modify, which may be capitalized.
PREFIX_ABBREVIATIONS = {
    "en": _parse_words(
        """abbr abt acc adj adm amb approx appr asst assoc atty attn avg brig ca capt cdr cf cllr
        cmdr col comdr cpl det dr drs e.g eg encl esp excl exec fmr fr gen gov hon i.e ie incl
        insp intl lieut lt maj messrs mlle mme mr mrs ms msgr mt mx natl pfc pres prof pvt rep
        reps resp rev sen sens sgt sr sra supt viz vs"""
    ),
    "de": _parse_words(
        """abb abs abt abzgl allg anh anl anm bd betr bspw bzgl bzw ca d.h dipl dr dt ehem eigtl
        einschl engl entspr ev evtl exkl fa fr franz frl frz geb gegr gem gest gesetzl ggf ggfs
        ggü hl hr hrn hrsg ing inkl insb insbes insg kath kfm kl lt med mind mio mr mrd mrs ms nr
        prof sog st stellv tel tsd u.a urspr usw v.a vgl vs z.b z.t zit zzgl zzt"""
    ),
    "es": _parse_words("aprox avda dña dr dra ej núm pág prof sr sra sres srta ud uds"),
    "fr": _parse_words("av bd cf dr env m mgr mlle mm mme pr st ste"),
    "it": _parse_words("avv ca dott ing pag prof sig"),
    "nl": _parse_words("bijv blz ca dhr dr drs excl incl ir mevr mr ong prof"),
    "pt": _parse_words("aprox av dr dra exmo pág prof sr sra"),
}
# Abbreviations that may also end a sentence.
GENERAL_ABBREVIATIONS = {
    "en": _parse_words(
        """acct addr al amt appt apr apt assn aug ave bal bldg blvd bros ch chap co corp cu dec
        dept dia diam dist div doz ed eds eq eqn esq est etc ext feb figs fl fri ft govt hr hrs inc
        jr jul lb lbs ltd mfg mgmt mi mins misc mo mon mos nos nov oct oz pct pg pkg pp pt qt qty
        rd ref refs sep sept sq st ste tbsp tel thu thur thurs tsp tue tues univ ver vol vols wk
        wks wt yd yds yr yrs"""
    ),
    "de": _parse_words(
        """apr aufl aug bhf chr co dez etc feb ff jh jhd jul kap mwst nov okt pkt sek sep sept std
        stk str tägl ust ziff zz"""
    ),
}
# Abbreviations that are also ordinary words or names.
HOMOGRAPH_ABBREVIATIONS = {
    "en": _parse_words("art fig gal jan jun mar max min no par para sat sec sect sun temp wed"),
    "de": _parse_words("art di do jan jun max mi min mo sa tab"),
}
# Words that are capitalized only at the start of a sentence.
SENTENCE_STARTERS = {
    "en": _parse_words(
        """a after also an and are as at because before but can could did do does for have he her
        here his how however i if in is it its let many meanwhile most my now on our please see she
        so some still thank thanks that the their then there these they this those we what when
        where which while who why would yet you your"""
    ),
    "de": _parse_words(
        """aber alle allerdings als also am an auch auf aus außerdem bei bis bitte da dabei daher
        damit danach dann das dass dazu dem den denn der deshalb die dies diese dieser dieses doch
        dort du ein eine einen einer er es für hier heute ich im in jetzt kein keine man mein meine
        mit nach nicht noch nun ob seit sie so trotzdem um und uns viele vom von vor wann warum was
        weil wenn wer wie wir wo zu zudem zum zur"""
    ),
}
ENGLISH_SUBJECT_PRONOUNS = _parse_words("i we he she they who")
ENGLISH_FUNCTION_WORDS = ENGLISH_SUBJECT_PRONOUNS | _parse_words(
    """a about after again all also am an and another any are as at be because been before but by
    can could did do does each every for from had has have her here his if in into is it its me
    more most much my no not now of on or our should so some than that the their them then there
    these this those to today tomorrow tonight too us very was were when which while will with
    without would yesterday you your"""
)
# The function words of English, German and French together.
FUNCTION_WORDS = (
    ENGLISH_FUNCTION_WORDS
    | SENTENCE_STARTERS["de"]
    | _parse_words("des einem eines habe haben hat ins ist sich sind über wird wurde")
    | _parse_words("à au aux avec dans de est et il je la le les nous pour sur un une vous")
)
# Frequent verbs whose object is often written as an emoji.
ENGLISH_TRANSITIVE_VERBS = _parse_words(
    """add adds ate bought bring brought buy buys choose click clicked drank drink drinks eat eating
    eats get gets got hate hates hit like liked likes love loved loves made make means need needed
    needs ordered press pressed saw see select send sends sent tap tapped type use used uses want
    wanted wants"""
)

GERMAN_MONTHS = _parse_words(
    "Januar Jänner Februar März April Mai Juni Juli August September Oktober November Dezember"
)
# Nouns that typically follow an ordinal number.
GERMAN_ORDINAL_NOUNS = GERMAN_MONTHS | _parse_words(
    """Auflage Bundesliga Etage FC Geburtstag Jahrestag Jahrhundert Jahrhunderts Jahrtausend
    Jubiläum Kapitel Klasse Lebensjahr Liga Mal Minute Obergeschoss Platz Preis Quartal Rang Runde
    Semester Spieltag Stock Weltkrieg Weltkriegs"""
)
