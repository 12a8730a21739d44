"""Recognises the answers that are text although they could be read as maths, and compares words."""

import re
from string import ascii_lowercase

from tango_fast.grading.spelling import WORD, Tokens
from tango_fast.grading.words import is_currency

_ELEMENT = (
    "(?>A[cglmrstu]|B[aehikr]?|C[adeflmnorsu]?|D[bsy]|E[rsu]|F[elmr]?|G[ade]|H[efgos]?|I[nr]?|Kr?|L[airuv]|M[cdgnot]"
    "|N[abdehiop]?|O[gs]?|P[abdmortu]?|R[abefghnu]|S[bcegimnr]?|T[abcehilms]|[UVW]|Xe|Yb?|Z[nr])"
)
# A molecule holds only element symbols and the punctuation of formulas or SMILES. It does not end in a value, as
# BC = 5 does, and it has no subscript of 0 or 1.
_ATOMS = re.compile(rf"(?!.*=[^a-zA-Z]*$|.*_[01]\b)(?:{_ELEMENT}|\((?:aq|[gl])\)|\\cdot|[cnops\d_]|[^\w,;<>])++")
_BOND = re.compile(rf"{_ELEMENT}[\d_{{}})\].]*+(?:\(?[=#]|\[|\((?={_ELEMENT}\w))?{_ELEMENT}|[cnos]\d[cnos(\[]")
_GENOTYPES = re.compile(r"(?=.*[A-Z])(?:([a-wyzA-Z])(?i:\1)|\\cdot|[^a-zA-Z`]|x)+")  # The letters are pairs of alleles.
_SHORT_WORDS = {"no", "an", "at", "by", "is", "it", "of", "on", "to", "up", "we"}
_TRUTH = {"yes": "true", "no": "false"}


def is_formula(tokens: Tokens) -> bool:
    """Return whether the tokens spell a molecule, a reaction or a genotype, in which each letter keeps its place."""
    text = "".join(token for token in tokens if not is_currency(token[1:]))  # CNY is not a molecule.
    atoms = text.replace(WORD, "")
    return bool(_GENOTYPES.fullmatch(text) or (_ATOMS.fullmatch(atoms) and _BOND.search(atoms)))


def same_word(reference: str, answer: str) -> bool:
    """Return whether two words are the same. Case counts in symbols, such as CO or Aabb, but not in ordinary words."""
    lowered = reference.lower()
    is_symbol = len(reference) < 3 or lowered[0] == lowered[1] or lowered in ascii_lowercase or is_formula((reference,))
    is_ordinary = not is_symbol or (reference[1:].islower() and lowered in _SHORT_WORDS)
    if is_ordinary and all(word.isupper() or word[1:].islower() for word in (reference, answer)):
        return _TRUTH.get(lowered, lowered) == _TRUTH.get(answer.lower(), answer.lower())
    return reference == answer
