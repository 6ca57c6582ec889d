"""Splits captions into words as the official COCO scorer does, without Java, and joins them again.

That scorer runs Stanford's Penn Treebank tokenizer, lower-cases, and drops punctuation. Like Stanford's,
this is a lexer in which the longest match wins. It sees one space-separated chunk at a time, and chunks
repeat so often that nearly all of them come from a cache.

It differs in two ways, both outside English: other scripts' punctuation goes too, and a caption in a script
that is written without spaces is split into characters.
"""

import functools
import itertools
import unicodedata
from collections.abc import Iterable

import regex

_LETTER = r"[\p{L}\p{M}]"
_ALNUM = r"[\p{L}\p{M}\d]"
_CLITIC = r"'(?i:[msd]|re|ve|ll)"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])*"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_COMPOUND_PART = rf"(?:[dDoOlL]['`]{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_COMPOUND_PART}(?:[-_\u2010\u2011]{_COMPOUND_PART})*"
_DOTTED_COMPOUND = r"[A-Za-z0-9][A-Za-z0-9.,]*(?:-(?:[A-Za-z](?:\.[A-Za-z])+\.|[A-Za-z0-9]+))+"
_SLASH_PART = r"[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_FIRM = r"[A-Z]+(?:[+&][A-Z]+)+"
_URL_END = r"""[^ "<>|()]+[^ "<>|.!?(){},-]"""

# These keep their full stop. The capitalised ones do so only when capitalised, being plain words otherwise.
_ABBREVIATIONS = """
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt
    wis wisc wyo Ark Az Del Ill La Mass Miss Ore Pa Tex Wash
    inc co cos corp pty ptys pte ptes ppty pptys ppte pptes ltd plc rt bancorp bhd assn univ intl sys
    tel est ext sq jr sr bros ed.d ph.d blvd rd esq etc al seq bldg
    mr mrs ms dr drs prof profs sen sens rep reps atty attys lt col gen messrs gov govs adm rev maj sgt cpl
    pvt capt st ste ave pres lieut hon brig cmdr comdr pfc spc supt supts det mt ft adj adv asst assoc ens
    insp mlle mme msgr sfc invt elec natl mfg mtg dept vs alex wm jos cie cf treas ph
"""
_ABBREVIATION = "|".join(
    f"{word[0]}(?i:{word[1:]})" if word.istitle() else f"(?i:{regex.escape(word)})"
    for word in sorted(_ABBREVIATIONS.split(), key=len, reverse=True)
)

# A rule's token is its first group, if it has one: what follows is context, which counts towards the
# match's length and is then read again. Of equally long matches the earliest rule wins.
_RULES = [
    regex.compile(rule)
    for rule in (
        r"(?i)(can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))(?:not|na|ta|me)",
        r"(?i)('t)(?:is|was)",
        r"</?[A-Za-z][\w:.-]*/?>",
        rf"({_WORD}){_CLITIC}",
        r"([A-Za-z]*[A-MO-Za-mo-z])(?i:n['`]t)",
        _WORD,
        r"(?i)'n'|'n(?= )|'em|'till?|'cause|'[2-9]0s|[ldj]'|(?:dunkin|somethin|ol)'",
        r"(?i)cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|o'o",
        rf"[A-HJ-XZn]['`]{_LETTER}{{2,}}",
        rf"{_LETTER}+[aeiouyAEIOUY]['`][aeiouA-Z]{_LETTER}*",
        rf"([yY]'){_LETTER}",
        rf"(?i:https?)://{_URL_END}",
        rf"(?:www\.(?:[\w-]+\.)+[A-Za-z]{{2,4}}|(?:[a-z]+\.)+(?:com|net|org|edu))(?:/{_URL_END})?",
        r"""[A-Za-z0-9][^ "<>|(){}]*@(?:[^ "<>|(){}.]+\.)*[^ "<>|(){}.]+""",
        rf"@[A-Za-z_]\w*|#{_LETTER}+",
        rf"({_CLITIC}|(?i:n['`]t))[^A-Za-z]",
        r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
        r"(?i)-[lr][rcs]b-",
        r"('\d\d) ",
        rf"{_SLASH_PART}(?:/{_SLASH_PART}){{1,2}}",
        r"[A-Z]*\$|[cCfF]#|[cC]\+\+",
        rf"(?:{_ABBREVIATION})\.",
        rf"{_INITIALS}\.",
        *(rf"((?:{word})\.)[,;:]" for word in (_WORD, _COMPOUND, _DOTTED_COMPOUND, _FIRM)),
        _DOTTED_COMPOUND,
        _COMPOUND,
        _FIRM,
        r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]",
        r"\.{3,}|-+|[?!]+|\*+|_+|#+|@+|<<|>>|''|.",
    )
]

_SPELT_OUT = {"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3", "¢": "cents", "£": "#", "€": "$"}
_PLAIN_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2019\x92", "'"),
        **dict.fromkeys("\u2018\u201b\x91", "`"),
        **dict.fromkeys("“”„«»\u2039\u203a\x93\x94", '"'),
        **dict.fromkeys("\u2013—―…\u200b\u200e\u200f\ufeff\0", " "),
        "\xad": "",
        **{sign: f" {spelling} " for sign, spelling in _SPELT_OUT.items()},
    }
)
_ENTITIES = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": " < ", "&gt;": " > ", "&nbsp;": " "}
# The official scorer means to drop brackets, but looks for these names in upper case, so they stay.
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_BRACKET_OF = {name: bracket for bracket, name in _BRACKETS.items()}
_BRACKET_NAME = regex.compile("|".join(_BRACKET_OF))
_OPENERS, _CLOSER = tuple("([{$"), regex.compile(rf"[)\]}}%]|{_CLITIC}|n't")
# Stanford's tokenizer predates emoji and deletes them, with all else that it does not know.
_DROPPED = regex.compile(r"""[.?!,:;"'`\p{C}\U00010000-\U0010ffff]|''|\.+|-{1,4}""")
_OTHER_PUNCTUATION = regex.compile(
    r"(?V1)[[\p{Terminal_Punctuation}¡¿་[\p{P}&&[\u3000-\u30ff\uff00-\uffef]]]--\p{ASCII}]"
)
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*")
_RUN = regex.compile(rf"(?:{_UNSPACED}\p{{M}}*)+")
_GAP = regex.compile(rf"(?<={_UNSPACED}\p{{M}}*) (?={_UNSPACED})")
_LONGEST_MEAN_WORD = 5  # Characters. Segmented Chinese and Japanese have about 2, and Thai 4.
_FUSED = frozenset({"cannot", "gonna", "wanna", "gotta", "lemme", "gimme"})
# What decoders put around a caption. Keras's tokenizer leaves them as bare words, which count only as a pair.
_MARKER = regex.compile(
    r"[<\[]\|?/?(s|start|end|[bes]os|[be]o[cst]|pad|null|cls|sep|(start|end)_?of_?text)\|?[\]>]"
    r"|\b(start|end)_?seq\b",
    regex.IGNORECASE,
)
_BARE_MARKERS = regex.compile(r"(\s*(?:start|[bs]os)) (.*) ((?:end|eos)\s*)")
_NUMBERED = regex.compile(r"(?i)(?:^|\P{L})(?:ca|figs?|prop|nos?|art|pp|op)\.$")
_SENTENCE_STARTS = frozenset(
    """A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More
    Mr. Ms. Now Once One Other Our She Since So Some Such That The Their Then There These They This We What
    When While Yet You""".split()  # noqa: SIM905
)


def has_unspaced_script(text: str) -> bool:
    """Whether any of this is in a script that is written without spaces: Chinese, Japanese, Thai and others."""
    return not text.isascii() and bool(_CHARACTER.search(text))


def is_unspaced(text: str) -> bool:
    """Whether its stretches of such a script are too long to be words."""
    return not text.isascii() and len(_CHARACTER.findall(text)) > _LONGEST_MEAN_WORD * len(_RUN.findall(text))


def is_by_character(vocabulary: Iterable[str]) -> bool:
    """Whether most of its words in such a script are single characters."""
    lengths = [len(_CHARACTER.findall(word)) for word in vocabulary if has_unspaced_script(word)]
    return lengths.count(1) > 2 / 3 * len(lengths)


def tokenize(text: str, *, by_character: bool | None = None) -> list[str]:
    """The lower-case words of a caption, without punctuation.

    `by_character` applies to scripts that are written without spaces. By default it is `is_unspaced`.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
        if is_unspaced(text) if by_character is None else by_character:
            text = _CHARACTER.sub(r" \g<0> ", text)
        text = _OTHER_PUNCTUATION.sub(" ", text)
    tokens: list[str] = []
    # The official scorer reads on into the next caption, which usually opens with "A".
    for chunk, following in itertools.pairwise([*text.split(), "A"]):
        words = _split_chunk(chunk)
        tokens += words
        if words and chunk[-1] == ".":
            tokens[-1] = _settle_full_stop(words[-1], chunk, following)
    return tokens


def without_markers(caption: str) -> str:
    """With blanks for markers such as <end>, so that every word keeps its place."""
    if bare := _BARE_MARKERS.fullmatch(caption):
        caption = f"{' ' * len(bare[1])} {bare[2]} {' ' * len(bare[3])}"
    return _MARKER.sub(lambda marker: " " * len(marker[0]), caption)


def words_of(caption: str, by_character: bool | None = None) -> list[str]:
    """Those that are learned and scored."""
    return tokenize(without_markers(caption), by_character=by_character)


def spelt(words: Iterable[str], by_character: bool = False) -> str:
    """The words as a person writes them, in a way that `tokenize` splits as it splits the words themselves.

    >>> spelt("a farmer 's goat -lrb- white -rrb- is n't here".split())
    "a farmer's goat (white) isn't here"
    """
    chunks: list[str] = []
    for word in words:
        word = _BRACKET_NAME.sub(lambda name: _BRACKET_OF[name[0]], word)
        last = chunks[-1] if chunks else ""
        clings = last.endswith(_OPENERS) or _CLOSER.fullmatch(word) or last + word in _FUSED
        if last and clings and _split_chunk(last + word) == _split_chunk(last) + _split_chunk(word):
            chunks[-1] += word
        else:
            chunks.append(word)
    spaced = " ".join(chunks)
    return unspaced if by_character and is_unspaced(unspaced := _GAP.sub("", spaced)) else spaced


def _settle_full_stop(token: str, chunk: str, following: str) -> str:
    """Only the next word tells "No. 5" from "no. Then", and "J. Smith" from "plan B. The"."""
    if following[0].isdecimal() and _NUMBERED.search(chunk) and token.isalpha():
        return token + "."
    starts_sentence = following[0].isupper() and following.capitalize() in _SENTENCE_STARTS
    if starts_sentence and len(token) == 2 and chunk[-2:].lower() == token:
        return token[0]
    return token


@functools.lru_cache(maxsize=2**17)
def _split_chunk(chunk: str) -> tuple[str, ...]:
    word = chunk.lower().removesuffix(",")
    if word.isascii() and word.isalpha() and word not in _FUSED:
        return (word,)
    for entity, character in _ENTITIES.items():
        chunk = chunk.replace(entity, character)
    tokens = []
    for piece in chunk.translate(_PLAIN_CHARACTERS).split():
        rest = piece + " "
        while rest != " ":
            matches = filter(None, (rule.match(rest) for rule in _RULES))
            longest = max(matches, key=lambda match: match.end())
            token = longest[longest.lastindex or 0]
            rest = rest[len(token) :]
            if token.isalnum() or not _DROPPED.fullmatch(token):
                tokens.append(_BRACKETS.get(token, token).replace("(", "-lrb-").replace(")", "-rrb-").lower())
    return tuple(tokens)
