"""Machine translation metrics (BLEU and chrF), and significance tests for their differences."""

# The name of the baseline in every ranking whose output is the untranslated source.
COPY_BASELINE_NAME = "copy of the source"
