"""Which of the bot's stores gives way when the disk budget is used up."""

from matchyard.worker.inputs.disk_budget import DiskBudget, Store


class Stores:
    """Stores whose items are nothing but sizes."""

    def __init__(self, bytes_max):
        self.budget, self.items = DiskBudget(bytes_max), {store: [] for store in Store}
        for store in Store:
            self.budget.register(store, lambda store=store: self._evict_oldest(store))

    @property
    def held(self):
        return {store: items for store, items in self.items.items() if items}

    def _evict_oldest(self, store):
        if not self.items[store]:
            return False
        self.budget.release(store, self.items[store].pop(0))
        return True

    def add_blobs(self, *sizes):
        self.items[Store.BLOB_CACHE] += sizes
        self.budget.charge(Store.BLOB_CACHE, sum(sizes))
        self.budget.trim()

    def add(self, store, size):
        if has_room := self.budget.reserve(store, size):
            self.items[store].append(size)
        return has_room


def test_blobs_give_way_to_the_other_stores_up_to_half_of_the_budget():
    stores = Stores(100)
    stores.add_blobs(25, 25, 25, 25)
    assert not stores.add(Store.KEPT_TREES, 51)
    assert stores.add(Store.KEPT_TREES, 50)
    stores.add_blobs(20)
    assert stores.held == {Store.KEPT_TREES: [50], Store.BLOB_CACHE: [25, 20]}


def test_spares_give_way_to_trees_and_never_the_reverse():
    stores = Stores(100)
    assert stores.add(Store.KEPT_TREES, 20) and stores.add(Store.SPARES, 20) and stores.add(Store.KEPT_TREES, 25)
    assert not stores.add(Store.SPARES, 10)
    assert stores.held == {Store.KEPT_TREES: [20, 25]}
    assert stores.add(Store.KEPT_TREES, 10)
    assert stores.items[Store.KEPT_TREES] == [25, 10]


def test_a_full_disk_costs_half_of_the_blobs_and_all_else():
    stores = Stores(100)
    stores.add_blobs(10, 10, 10, 10)
    assert stores.add(Store.KEPT_TREES, 20) and stores.add(Store.SPARES, 20)
    stores.budget.free_disk()
    assert stores.held == {Store.BLOB_CACHE: [10, 10]}


def test_images_push_out_the_other_stores_and_never_the_reverse():
    stores = Stores(100)
    assert stores.add(Store.SPARES, 20) and stores.add(Store.KEPT_TREES, 15)
    stores.items[Store.IMAGES].append(60)
    stores.budget.charge(Store.IMAGES, 60)
    stores.budget.give_way_to_images()
    assert stores.held == {Store.KEPT_TREES: [15], Store.IMAGES: [60]}
    assert not stores.add(Store.KEPT_TREES, 21)
    assert stores.items[Store.IMAGES] == [60]


def test_kept_trees_give_way_to_those_of_workers_and_those_to_images():
    stores = Stores(100)
    assert stores.add(Store.KEPT_TREES, 30) and stores.add(Store.WORKER_TREES, 30)
    assert not stores.add(Store.KEPT_TREES, 30)
    assert stores.held == {Store.WORKER_TREES: [30]}
    stores.budget.charge(Store.IMAGES, 60)
    stores.budget.give_way_to_images()
    assert stores.held == {}
