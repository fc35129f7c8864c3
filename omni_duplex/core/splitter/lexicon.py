"""Words that decide whether a full stop ends a sentence. No Unicode property knows these.

An entry in lower case also matches when capitalised. Any other matches only as written, since
"sat" and "CA" are not the abbreviations that "Sat" and "ca" are.
"""

import json
from importlib.resources import files


class Words:
    def __init__(self, entries: str) -> None:
        listed = entries.split()
        self._forms = {form for word in listed for form in (word, word[0].upper() + word[1:])}
        self._prefixes = {form[:end] for form in self._forms for end in range(len(form) + 1)}

    def __contains__(self, word: str) -> bool:
        return word in self._forms

    def could_become(self, prefix: str) -> bool:
        return prefix in self._prefixes


# The sentence-break suppressions of Unicode's CLDR 46.1, by language. `cldr-LICENSE` covers them.
_CLDR: dict[str, list[str]] = json.loads(
    (files(__package__) / "cldr-suppressions.json").read_bytes()
)


def _cldr(*languages: str) -> set[str]:
    """The words that end in a full stop, without it."""
    entries = " ".join(entry for language in languages for entry in _CLDR[language])
    return {word[:-1] for word in entries.split() if word.endswith(".") and len(word) > 2}


# Many are whole words in another language ("end", "so"), so a capital after one begins a sentence.
CLDR_SHORT = Words(" ".join(_cldr(*_CLDR)))
CLDR_SHORT_FOLDED = frozenset(word.lower() for word in _cldr(*_CLDR))
# Titles, which the Romance languages capitalise, and German adjectives, whose nouns are.
CLDR_BEFORE_NAMES = {
    *filter(str.istitle, _cldr("es", "fr", "it", "pt")),
    *filter(str.islower, _cldr("de")),
} - {"All", "Ant", "Bien", "Kit", "Liv", "Mar", "Mart", "Rol", "Sol", "am", "led"}  # whole words

# Something always follows these.
NEVER_LAST = Words("""
    mr mrs Ms Mx dr MR MRS DR Drs Prof Messrs Rev Hon Pres Gov Sen Rep Gen Col
    Maj Capt Cpt Lt Sgt Cpl Pvt Adm Cmdr Supt Insp Det Atty Amb Asst Assoc Mt Fr Msgr
    e.g i.e eg vs cf viz a.k.a approx incl excl esp
    Hr Hrn Frl Dipl z.B d.h u.a u.U z.T i.d.R bzw bspw vgl ggf evtl inkl zzgl sog ca
    MM Mme Mmes Mlle Mgr p.ex
    EE sra srta Sres Dra Dña Lic Ing Avda p.ej aprox Sig Sig.ra Dott Dott.ssa Avv Profa Exmo Exma
    dhr mevr bijv ул проф акад тов т.е т.к т.н напр
    डॉ प्रो श्री د أ
""")

# These may end a sentence, but a name follows as often: only a STARTERS word shows the end.
BEFORE_NAMES = Words("""
    St Ste Sta Sto Ft Jr Sr Esq Inc Ltd Co Corp Bros Dept Univ Inst Assn Govt Intl Natl
    Ave Av Blvd Rd Hwy Ln Sq Str Calif Fla Ud Uds Vd Mio Mrd Tel Nr Abb Abs Kap Bd UU
    prof dott sig med v z u i o s г им см
""")

# After these a number or lower case goes on, and a capital begins a sentence.
BEFORE_NUMBERS = Words("""
    etc usw ecc enz al ibid a.m p.m A.M P.M no nos fig figs eq eqs vol vols chap sec sect para ref
    Art Ex ed eds est ext apt dept tel ver misc avg min mins max yr yrs mo
    oz yd gal Op N° Nº pág núm т.д т.п др руб тыс млн стр рис гг
    Jan feb Mar apr Jun jul aug sep sept oct nov dec Okt Dez janv févr déc
    Mon tue tues Wed thu thur thurs fri Sat Sun
""")

SHORT_WEEKDAYS = Words("Mon Tue Tues Wed Thu Thur Thurs Fri Sat Sun")
SHORT_MONTHS = Words("Jan Feb Mar Apr May Jun Jul Aug Sep Sept Oct Nov Dec")
CLOCK = Words("a.m p.m")
AFTER_CLOCK = Words("""
    Monday Tuesday Wednesday Thursday Friday Saturday Sunday Eastern Central Mountain Pacific
    UTC GMT CET CEST BST IST JST ET EST EDT CT CST CDT MT MST MDT PT PST PDT
""")

# A capital after one of these is a label, not somebody's initial.
LABELS = Words("""
    plan option vitamin type grade class group point part section appendix exhibit gate row
    size answer letter series model drive building block team side hepatitis
""")

# A number after one of these is part of the sentence, even if it is a list's next one.
BEFORE_COUNTS = Words("""
    to of by at in on for from than or and is are be was equals about step page number level
    chapter version figure table press dial choose select
""")

# German writes ordinals as "3.", and capitalises the nouns after them.
BEFORE_ORDINALS = Words("""
    am im vom zum zur beim ins der die das den dem des jeden jeder jedes
    sein seine seinen seinem seiner ihr ihre ihren ihrem ihrer mein meine meinen meinem unser
""")
AFTER_ORDINALS = Words("""
    Januar Jänner Februar März April Mai Juni Juli August September Oktober November Dezember
    Jahrhundert Jahrhunderts Stock Etage Klasse Platz Geburtstag Auflage
""")

# Capitalised, these are far more often a sentence's first word than a name.
STARTERS = Words("""
    A An The This That These Those There Here It Its I We You He She They My Our Your His Her Their
    What When Where Which Who Why How Is Are Was Were Do Does Did Can Could Would Should Have Has
    And But Or So Yet If As At In On For From To With By After Before Because Although While Since
    Then Now Next Later Today Tomorrow However Also Still Meanwhile Finally Otherwise Yes No Not
    All Some Many Most Each Every Both Everyone Nobody Nothing One Please Thanks Thank Let Don
    Be Come Go Try See Take Bring Call Ask Turn Use Make Keep Tell Give Get Look Add Check
    Der Die Das Ein Eine Er Sie Es Wir Ich Dann Danach Aber Und Wie Wer
    Il Elle Ils Nous Vous Je Ce Les Une Puis Mais Los Las Una Pero Luego Ella
    Он Она Они Мы Это Но Потом
""")

# Japanese and Korean go on after a quote with a particle, as English does in lower case.
AFTER_QUOTES = ("と", "って", "라고", "하고")
