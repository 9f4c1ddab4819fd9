"""What a user can ask of the cache: to save an idle slot to a file, to restore it, and to erase a conversation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from outcrop.cache.disk import EmbeddingStore, SlotFile, open_file, write_file
from outcrop.cache.eviction import SlotEvictor
from outcrop.cache.fingerprint import Settings
from outcrop.cache.handle import Handle
from outcrop.cache.identity import common, may_see
from outcrop.cache.index import PrefixIndex, Tier
from outcrop.cache.keys import with_own_keys
from outcrop.cache.misses import Losses
from outcrop.cache.policy import is_branch
from outcrop.cache.ram import RamStore
from outcrop.cache.slots import Slot, Slots
from outcrop.cache.snapshot import EMPTY, Blobs, CacheError, Snapshot
from outcrop.cache.transfer import Transfer
from outcrop.errors import RequestError


@dataclass(frozen=True)
class SlotActions:
    """Has no state of its own. To a client, a slot of another scope is an empty one. It is for the engine's thread."""

    slots: Slots
    index: PrefixIndex
    ram: RamStore
    transfer: Transfer
    evictor: SlotEvictor
    losses: Losses
    settings: Callable[[], Settings]
    max_tokens: int
    embeddings: EmbeddingStore | None

    def _idle(self, number: int) -> Slot:
        slot = self.slots.numbered(number)
        if slot.busy:
            raise RequestError(f"Slot {number} is busy. Try again when its request has ended.")
        self.evictor.copy_released()
        return slot

    def save(self, number: int, path: Path, scope: str) -> tuple[int, int]:
        slot = self._idle(number)
        copy = self._copy_of(slot.latest) if slot.retired else None
        if not (slot.keeps or copy) or not may_see(scope, slot.scope):
            raise RequestError(f"Slot {number} holds no conversation. Send it a prompt first.")
        if copy:
            entry = self.ram.find(copy) or self.transfer.disk_to_ram(copy, len(slot.latest.tokens))
        else:
            self.evictor.spiller.finish(slot)
            entry = self.transfer.to_ram(slot, self.transfer.describe(slot))
        if entry is None:
            raise CacheError(f"Slot {number} passes through RAM to be saved, and does not fit. Raise --cache-ram.")
        self.ram.settle()
        snapshot = with_own_keys(self.ram.shape, entry.snapshot)  # It may have inherited another scope's checkpoints.
        blobs = {key: self.ram.arena[source] for key, source in zip(snapshot.keys, entry.snapshot.keys, strict=True)}
        return len(snapshot.tokens), write_file(path, self.ram.shape, self.settings(), snapshot, blobs)

    def _copy_of(self, conversation: Snapshot) -> Snapshot | None:
        """RAM's snapshot of exactly these tokens, or else one on the disk from which their end can be restored."""
        entry = self.ram.find(conversation)
        if entry:
            return entry.snapshot
        length = len(conversation.tokens)
        for each in self.index.neighbours(Tier.DISK, conversation.tokens, conversation.namespace):
            if each.shared == length and (length in each.snapshot.checkpoints or not self.ram.shape.state_bytes):
                return each.snapshot.up_to(length)
        return None

    def restore(self, number: int, path: Path, scope: str) -> tuple[int, int]:
        """The slot stays as it was unless the whole file can be restored."""
        slot = self._idle(number)
        with open_file(path, self.ram.shape, self.settings()) as file:
            snapshot = self._load(file, path, scope)
        length = len(snapshot.tokens)
        if self.slots.pages_left(length) < 0:
            raise RequestError(f"Running requests leave no room for {length:,} tokens. Try again when they end.")
        with self.ram.protecting(snapshot):
            self.evictor.preserve(slot)
            self.evictor.clear(slot)
            self.slots.states.equip(slot.memory)
            self.evictor.grow(slot, length)
            self.transfer.to_slot(slot, snapshot, length, origin=None, shared_pages=0)
        self.slots.assign(slot, replace(snapshot, pages=(), checkpoints={}))
        slot.checkpoints.keys = dict(snapshot.checkpoints)
        slot.latest = slot.conversation
        slot.scope = scope
        slot.used = next(self.ram.clock)
        slot.minor = False
        return length, file.nbytes

    def _load(self, file: SlotFile, path: Path, scope: str) -> Snapshot:
        """Brings a slot file to RAM, under the keys that its blobs have in this engine and scope."""
        saved = file.snapshot
        length = len(saved.tokens)
        if saved.namespace.scope and not may_see(scope, saved.namespace.scope):
            raise CacheError(f"{path.name} was saved with another API key. Restore it with that key.")
        if length >= self.max_tokens:
            raise CacheError(f"{path.name} holds {length:,} tokens, too many for the context. Raise --max-context.")
        if with_own_keys(file.manifest.shape, saved).keys != saved.keys:
            raise CacheError(f"{path.name} does not hold the state of its own tokens. Save it again.")
        own = with_own_keys(self.ram.shape, replace(saved, namespace=replace(saved.namespace, scope=scope)))
        key_in_file = dict(zip(own.keys, saved.keys, strict=True))

        def read(blobs: Blobs) -> None:
            file.read({key_in_file[key]: data for key, data in blobs.items()})

        entry = self.ram.load(own, read)
        if entry is None:
            raise CacheError(f"RAM has no room for the {length:,} tokens of {path.name}. Raise --cache-ram.")
        return entry.snapshot

    def erase(self, number: int, scope: str) -> int:
        """Every turn and branch goes, from the idle slots, RAM and the disk, or a request would bring it back."""
        slot = self._idle(number)
        erased = slot.latest
        if erased is EMPTY or not may_see(scope, erased.namespace.scope):
            return 0

        branches = [erased]

        def unwanted(snapshot: Snapshot) -> bool:
            is_unwanted = may_see(scope, snapshot.namespace.scope) and is_branch(erased, snapshot)
            if is_unwanted:
                branches.append(snapshot)
            return is_unwanted

        self._keep_root(erased)
        for each in self.slots.all:
            if each is slot or (not each.busy and unwanted(each.latest)):
                self.evictor.clear(each)
                each.latest = EMPTY
        self.losses.add(erased, "erased")
        for snapshot in list(filter(unwanted, self.ram.entries)):
            self.losses.add(snapshot, "erased")
            self.ram.drop(snapshot)
        if self.ram.store:
            self.ram.settle()
            self.ram.store.erase(unwanted)
        if self.embeddings:
            for snapshot in (*branches, *self._take_unfinished(erased, scope)):
                self.embeddings.erase(snapshot)
        return len(erased.tokens)

    def _take_unfinished(self, erased: Snapshot, scope: str) -> list[Snapshot]:
        """The conversation's prompts that were not read to their end. All their images may have been stored."""
        taken = []
        for prompt in tuple(self.slots.unfinished):
            continues = common(erased.tokens, prompt.tokens) == len(erased.tokens)
            if may_see(scope, prompt.namespace.scope) and (continues or is_branch(erased, prompt)):
                self.slots.unfinished.remove(prompt)
                taken.append(prompt)
        return taken

    def erase_conversations(self, handles: Sequence[Handle], scope: str) -> bool:
        """Erases what the handles name, also from other models' part of the disk, and keeps no record of its tokens.

        Returns False if a running request has one of the conversations, and so will bring it back.
        """

        def unwanted(snapshot: Snapshot) -> bool:
            return may_see(scope, snapshot.namespace.scope) and any(handle.names(snapshot) for handle in handles)

        self.evictor.copy_released()
        store = self.ram.store
        idle = [slot for slot in self.slots.all if not slot.busy and unwanted(slot.latest)]
        in_memory = [*(slot.latest for slot in idle), *filter(unwanted, self.ram.entries)]
        copies = [(self.ram.shape, snapshot) for snapshot in in_memory]
        if store:
            copies += [(entry.shape, entry.snapshot) for entry in store.stored() if unwanted(entry.snapshot)]
        own = [snapshot for shape, snapshot in copies if shape == self.ram.shape]
        for snapshot in {(each.namespace, each.tokens[: each.root].tobytes()): each for each in own}.values():
            self._keep_root(snapshot)
        for slot in idle:
            self.evictor.clear(slot)
            slot.latest = EMPTY
        for snapshot in list(filter(unwanted, self.ram.entries)):
            self.ram.drop(snapshot)
        if store:
            self.ram.settle()
            store.erase(unwanted, every_model=True)
        if self.embeddings:
            for shape, snapshot in copies:
                self.embeddings.of_model(shape.fingerprint).erase(snapshot)
        for prompt in list(filter(unwanted, self.slots.unfinished)):
            self.slots.unfinished.remove(prompt)
            if self.embeddings:
                self.embeddings.erase(prompt)
        self.losses.erase(unwanted)
        return not any(slot.busy and unwanted(slot.conversation) for slot in self.slots.all)

    def _keep_root(self, erased: Snapshot) -> None:
        """Saves the root on its own, since the disk may have it only as a part of what is erased."""
        if not erased.root or not self.ram.store:
            return
        root = erased.up_to(erased.root)
        entry = self.ram.find(root)
        if entry is None:
            holders = self.index.neighbours(Tier.DISK, erased.tokens, erased.namespace)
            usable = [each.snapshot for each in holders if each.shared >= erased.root]
            if not usable or (self.ram.shape.state_bytes and erased.root not in usable[0].checkpoints):
                return
            try:
                entry = self.transfer.disk_to_ram(usable[0], erased.root)
            except CacheError:
                return  # Erasing matters more, and the root can be read afresh.
        if entry:
            # Its last page is named after the tokens that follow the root too, and is stored without them.
            own = with_own_keys(self.ram.shape, entry.snapshot)
            self.ram.save(own, dict(zip(own.keys, entry.snapshot.keys, strict=True)))
