"""Facts: numbers, amounts, measurements and clock times, which are localized and verified by rule.

    parser.find_facts -> formatting.simplify_source_facts -> model -> verification.verify_facts

`conventions` and `unit_names` hold the locale data, most of it from CLDR. The parser uses
`number_words` and `times`. The verifier uses `value_matching`, `time_matching` and `unit_checks`.
"""
