"""The fixed limits on one request. The pipeline enforces them, and clients may rely on them."""

MAX_TEXT_CHARACTERS = 2_000_000  # Per text.
MAX_RAW_TEXT_CHARACTERS = 16_384  # Per text that bypasses preprocessing.
MAX_TEXT_HYPOTHESES_PER_REQUEST = 10_000  # Texts times outputs per text, or candidates to score.
MAX_SEGMENT_HYPOTHESES_PER_REQUEST = 100_000  # Sentences times outputs per sentence.
MAX_MARKUP_TOKENS = 200_000  # Tags and entities per text.
MAX_MARKUP_DEPTH = 256  # Nested elements.
MAX_GLOSSARY_TERMS = 20_000
MAX_TERM_CHARACTERS = 200  # Per side of a glossary term.
MAX_CANDIDATES_PER_SOURCE = 1000  # In a Score request.
MAX_ARMS = 16  # Per comparison or experiment.
MAX_ARM_NAME_CHARACTERS = 200
MAX_EVALUATED_CHARACTERS = 1_000_000  # In the references of a Compare request.
MAX_CALLER_KEY_BYTES = 256
MAX_MESSAGE_BYTES = 4 << 20  # gRPC's default limit on a received message.
