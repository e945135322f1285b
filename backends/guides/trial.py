"""The API process's grammar checker."""

from backends.guides.trial_process import GrammarChecker

tried_lark = GrammarChecker().check
