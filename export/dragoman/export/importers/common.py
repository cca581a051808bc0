"""The result type of the importers, and their shared tokenizer handling."""

from pathlib import Path
from typing import Annotated, NamedTuple, TypeAlias

from google.protobuf.message import DecodeError
from pydantic import AfterValidator, BaseModel, RootModel
from sentencepiece import sentencepiece_model_pb2
from torch import Tensor

from dragoman.bundle.manifest import Hyperparameters, LanguagePair
from dragoman.errors import InvalidArgument
from dragoman.export.importers.model_files import ModelFiles
from dragoman.zoo.layers.activations import ACTIVATIONS

# An alias made by a `type` statement could not be called as a constructor.
TokenizerProto: TypeAlias = sentencepiece_model_pb2.ModelProto  # noqa: UP040
PieceProto = TokenizerProto.SentencePiece
SPECIAL_PIECE_TYPES = {
    "<pad>": PieceProto.CONTROL,
    "</s>": PieceProto.CONTROL,
    "<unk>": PieceProto.UNKNOWN,
}

type CardFields = dict[str, str | list[str]]


class ConvertedModel(NamedTuple):
    """A pretrained model, expressed as one of the zoo's architectures."""

    architecture: str
    hyperparameters: Hyperparameters
    tensors: dict[str, Tensor]  # The architecture's state dict.
    tokenizer_proto: TokenizerProto  # Its piece ids are the model's token ids.
    source_tokenizer_proto: TokenizerProto | None  # None if `tokenizer_proto` serves both sides.
    languages: tuple[LanguagePair, ...]
    tasks: dict[str, str]  # The prefix of each task.
    card_fields: CardFields


def validate_activation(name: str) -> str:
    """Return `name`, or raise ValueError if it is not in ACTIVATIONS."""
    if name not in ACTIVATIONS:
        raise ValueError(f"{name!r} is not one of {', '.join(ACTIVATIONS)}")
    return name


ActivationName = Annotated[str, AfterValidator(validate_activation)]


def read_tokenizer_proto(path: Path) -> TokenizerProto:
    """Parse the SentencePiece model at `path`, or raise InvalidArgument."""
    try:
        return TokenizerProto.FromString(path.read_bytes())
    except DecodeError:
        raise InvalidArgument(f"{path.name} is not a SentencePiece model") from None


class _AddedToken(BaseModel):
    id: int = 0
    content: str
    special: bool = False


class _AddedTokenFields(BaseModel):
    added_tokens: list[_AddedToken] = []  # In tokenizer.json.
    added_tokens_decoder: dict[int, _AddedToken] = {}  # In tokenizer_config.json.


def extend_vocabulary(
    tokenizer_proto: TokenizerProto, model_files: ModelFiles, vocabulary_size: int
) -> TokenizerProto:
    """Extend `tokenizer_proto` in place to `vocabulary_size` pieces, and return it.

    The new pieces are the model's added tokens, and fillers for the ids that have no token. Fillers
    and special tokens are control pieces, which match no text.
    """
    added_tokens = _read_added_tokens(model_files)
    pieces = tokenizer_proto.pieces
    for token_id in range(vocabulary_size):
        added_token = added_tokens.get(token_id)
        if token_id == len(pieces):
            added_token = added_token or _AddedToken(content=f"<unused_{token_id}>", special=True)
            pieces.add(piece=added_token.content, type=PieceProto.USER_DEFINED)
        if added_token and added_token.special and pieces[token_id].type != PieceProto.UNKNOWN:
            pieces[token_id].type = PieceProto.CONTROL
    return tokenizer_proto


def _read_added_tokens(model_files: ModelFiles) -> dict[int, _AddedToken]:
    """Return the added tokens by id, from the three files in which Transformers may store them."""
    added_tokens: dict[int, _AddedToken] = {}
    if model_files.find_file("added_tokens.json"):
        ids = model_files.read_validated_json("added_tokens.json", RootModel[dict[str, int]]).root
        added_tokens = {token_id: _AddedToken(content=text) for text, token_id in ids.items()}
    for file_name in ("tokenizer_config.json", "tokenizer.json"):
        if model_files.find_file(file_name):
            fields = model_files.read_validated_json(file_name, _AddedTokenFields)
            added_tokens |= fields.added_tokens_decoder
            added_tokens |= {token.id: token for token in fields.added_tokens}
    return added_tokens
