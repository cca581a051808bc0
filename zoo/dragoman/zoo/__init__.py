"""The architectures, in PyTorch. To add one, subclass `Architecture` and register it here."""

from collections.abc import Callable

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.attention import AttentionSeq2Seq
from dragoman.zoo.fixed_vector import FixedVectorSeq2Seq
from dragoman.zoo.gru import GRUEncoderDecoder
from dragoman.zoo.marian import Marian
from dragoman.zoo.pointer_generator import PointerGenerator
from dragoman.zoo.rctm import RecurrentContinuousTranslationModel
from dragoman.zoo.rnnsearch import RNNsearch
from dragoman.zoo.t5 import T5
from dragoman.zoo.transformer import Transformer

TRAINABLE_ARCHITECTURES: dict[str, Callable[..., Architecture]] = {
    "rctm": RecurrentContinuousTranslationModel,
    "gru": GRUEncoderDecoder,
    "fixed-vector": FixedVectorSeq2Seq,
    "rnnsearch": RNNsearch,
    "attention": AttentionSeq2Seq,
    "pointer-generator": PointerGenerator,
    "transformer": Transformer,
}
# Marian and T5 can only be imported: training has neither their special tokens nor their weight
# initialization.
ARCHITECTURES = TRAINABLE_ARCHITECTURES | {"marian": Marian, "t5": T5}
