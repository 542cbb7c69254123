"""Explain how a circuit performs its task, at the token positions of one reference prompt.

Gradients select the candidates. A group or a link is reported only if a patch confirms it.

1. `tasks.alignment` selects prompts that align with the reference prompt.
2. `patch_runner` runs the circuit on those prompts, with and without patches. It uses
   `link_patching` for links.
3. `attribution` measures what each head reads, what each component writes, and the importance of
   each component at each position.
4. `grouping` groups the components, ablates each group, and patches the paths between groups.
5. `variables` patches each group from counterfactuals, to find the variables that it carries.
6. `descriptions` generates a name and a sentence for each group.

`pipeline` runs these stages, and returns the `Explanation` of `result`. `component_summary`
collects the measurements of one head or MLP.
"""

from ibc_lite.explanation.component_summary import ComponentSummary
from ibc_lite.explanation.pipeline import explain
from ibc_lite.explanation.result import Explanation

__all__ = ["ComponentSummary", "Explanation", "explain"]
