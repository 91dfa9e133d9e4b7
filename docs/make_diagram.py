"""Draw the diagram in architecture.md from runs' stages. The test that compares them prints the new one."""

from winnow.stages.base.stage import Stage


def diagram(jobs: list[Stage]) -> str:
    """Return a Mermaid graph of the stages' inputs, without the edges that others imply."""
    inputs: dict[str, set[str]] = {}
    for job in jobs:
        found = {item.name for items in job.inputs().values() for item in items if isinstance(item, Stage)}
        inputs.setdefault(job.name, set()).update(found)

    def upstream(name: str) -> set[str]:
        return inputs[name].union(*map(upstream, inputs[name]))

    direct = {name: found - set().union(*map(upstream, found)) for name, found in inputs.items()}
    edges = sorted(f"    {' & '.join(sorted(found))} --> {name}\n" for name, found in direct.items() if found)
    return f"```mermaid\nflowchart LR\n{''.join(edges)}```"
