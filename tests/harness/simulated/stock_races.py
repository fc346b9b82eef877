"""DeepSpeed's own races, which fail no test. `test_stock_races.py` shows each without the layer."""

# A function that the earlier access is inside, and one that the later access is inside.
KNOWN = {
    "a gather does not wait for the step": (
        "zero/stage3.py:_reassign_or_swap_out_partitioned_parameters",
        "zero/partition_parameters.py:all_gather_coalesced",
    ),
}
# Where the phases call DeepSpeed's step, it is for the layer to put the streams in order.
_THE_LAYERS_UPDATE = "engine/update.py:"


def name_of(race):
    earlier, later = race.earlier.site.functions, race.later.site.functions
    if any(function.startswith(_THE_LAYERS_UPDATE) for function in earlier + later):
        return None
    return next((name for name, pair in KNOWN.items() if pair[0] in earlier and pair[1] in later), None)
