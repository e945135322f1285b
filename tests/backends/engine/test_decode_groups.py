"""Which decodes read their keys together, and what it costs the host to find out."""

from array import array

from backends.engine.batch_builder import pack_step
from backends.engine.decode_groups import MIN_SHARED_BLOCKS, group_decodes
from backends.protocol.packed_step import GroupMember, input_slices
from backends.protocol.requests import Request
from backends.scheduler.sequence import Chunk, Sequence
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits
from tests.support.scheduler_simulation import Simulation


class CountingTable(list):
    reads = 0

    def __getitem__(self, index):
        assert isinstance(index, int)
        self.reads += 1
        return super().__getitem__(index)


def decode(*parts):
    """Each part is a name and a number of blocks. The decode is the first token of one more block."""
    sequence = Sequence(0, Request([0], 1))
    blocks = [(name, index) for name, count in parts for index in range(count)]
    sequence.block_table = CountingTable([*blocks, object()])
    return Chunk(sequence, len(blocks) * BLOCK_TOKENS, len(blocks) * BLOCK_TOKENS + 1, samples=True)


def members_of(fields):
    size = len(GroupMember._fields)
    return [GroupMember(*fields[start : start + size]) for start in range(0, len(fields), size)]


def shared_prefixes(fields):
    """Returns the blocks that each group of decodes shares."""
    members, groups = members_of(fields), {}
    for row, member in enumerate(members):
        rows = range(row - member.prefix_before, row + member.prefix_after + 1)
        if member.prefix_len:
            groups[tuple(each + members[each].offset for each in rows)] = member.prefix_len // BLOCK_TOKENS
    return groups


def test_a_group_shares_what_all_its_members_have():
    chunks = [decode(("a", 90)), decode(("b", 40)), decode(("a", 70), ("c", 30)), decode(("d", 99))]
    chunks += [decode(("b", 40), ("e", 1)), decode(("a", 80))]
    assert shared_prefixes(group_decodes(chunks)) == {(0, 2, 5): 70, (1, 4): 40}


def test_a_short_prefix_is_not_shared():
    assert group_decodes([decode(("a", MIN_SHARED_BLOCKS - 1), (name, 50)) for name in "bc"]) == []
    chunks = [decode(("a", MIN_SHARED_BLOCKS), (name, 50)) for name in "bc"]
    assert shared_prefixes(group_decodes(chunks)) == {(0, 1): MIN_SHARED_BLOCKS}


def test_a_common_system_prompt_does_not_hide_longer_prefixes():
    chunks = [decode(("system", 20), (name, 500)) for name in "ababc"]
    assert shared_prefixes(group_decodes(chunks)) == {(0, 2): 520, (1, 3): 520}
    chunks = [decode(("system", 500), (name, 20)) for name in "ababc"]
    assert shared_prefixes(group_decodes(chunks)) == {(0, 1, 2, 3, 4): 500}


def test_draft_tokens_stay_with_their_sequence():
    first, second = decode(("a", 3)), decode(("b", 3))
    drafts = [Chunk(second.sequence, second.start + step, second.stop + step, True) for step in (1, 2)]
    members = members_of(group_decodes([first, second, *drafts]))
    assert [(each.sequence_before, each.sequence_after) for each in members] == [
        (0, 0),
        (0, 2),
        (1, 1),
        (2, 0),
    ]


def test_no_block_table_is_walked():
    chunks = [decode(("system", 8000), (name, 8000)) for name in range(8)]
    assert shared_prefixes(group_decodes(chunks)) == {tuple(range(8)): 8000}
    assert sum(chunk.sequence.block_table.reads for chunk in chunks) < 100


def test_requests_that_arrive_together_share_a_prefix_that_was_not_cached():
    simulation, prefix = Simulation(EngineLimits(1024, 4, 256), 256), list(range(600))
    scheduler = simulation.scheduler
    for number in range(4):
        simulation.add(number, Request([*prefix, *[number] * 50], 20))
    while (step := scheduler.schedule()).num_decodes < 4:
        pass
    packed = pack_step(step, [])
    fields = array("i", packed.data)[input_slices(packed.num_tokens, packed.num_seqs).decode_groups]
    assert shared_prefixes(fields) == {(0, 1, 2, 3): 600 // BLOCK_TOKENS}
