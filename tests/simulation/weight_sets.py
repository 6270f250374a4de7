"""A simulated worker's sets of weights, and the checkpoints that it reads them from."""

from phalanx.protos import shard_pb2 as pb

DAMAGED = "damaged"
"""In place of a checkpoint's id."""


def without_files(wanted):
    """A slice that stays the same when the weights are updated."""
    found = pb.Slice()
    found.CopyFrom(wanted)
    found.model = found.folder = ""
    return found


class Sets:
    def __init__(self, host):
        self.in_memory = {}
        """Each set's id, by its number."""
        self._place = None
        self._host = host
        self._cluster = host.cluster

    def _read(self, wanted):
        """The id of a set's files, or None if they are gone. A machine's pin outlives the folder."""
        if not wanted.number:
            return self._host.weights_id
        if wanted.files.folder in self._cluster.overwritten:
            return None
        pins, key = self._host.memory.pins, wanted.identity.pin_key
        if key not in pins and (found := self._cluster.folders.get(wanted.files.folder)):
            pins[key] = found
        return pins.get(key)

    def _keep_only(self, sets):
        assert len(sets) <= 2, "a rank has only two places for sets"
        numbers = {each.number for each in sets if not each.is_files_only}
        self.in_memory = {number: found for number, found in self.in_memory.items() if number in numbers}

    def load(self, load):
        """Returns why the sets cannot be loaded, if they cannot."""
        sets = [pb.WeightSet(number=load.weights, files=load.slice, identity=load.identity), *load.other_sets]
        self._keep_only(sets)
        if (place := (load.slice.rank, load.slice.size)) != self._place:
            self.in_memory, self._place = {}, place
        wanted = [each for each in sets if not each.is_files_only]
        if len(wanted) > self._host.room_for_sets:
            return "There is no room."
        for each in wanted:
            found = self.in_memory.get(each.number) or self._read(each)
            if not found or found in self._cluster.unloadable:
                return f"The weights in {each.files.folder} cannot be loaded."
            self.in_memory[each.number] = found
        return ""

    def can_read(self, verify):
        first = pb.WeightSet(number=1 if verify.slice.folder else 0, files=verify.slice, identity=verify.identity)
        return all(self._read(each) == each.identity.weights_id for each in (first, *verify.other_sets))

    def stage(self, stage):
        self._keep_only(stage.sets)
        staged = pb.Staged(number=stage.number)
        for each in stage.sets:
            found = self._read(each)
            if each.identity.weights_id:
                assert each.is_files_only or each.number in self.in_memory, "a Stage names a set that was never loaded"
            elif found in (None, DAMAGED):
                staged.problem = f"{each.files.folder} is {found or 'gone'}."
            else:
                staged.weights_id = found
                staged.lacks_room = not each.is_files_only and self._host.room_for_sets < 2
                if not (each.is_files_only or staged.lacks_room):
                    self.in_memory[each.number] = found
        return staged
