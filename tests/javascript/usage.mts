// `make lint` checks that the types fit the ways in which React and Svelte call a store.

import { follow, type Snapshot } from "../../materializer/web/javascript/types.js";

declare function useSyncExternalStore<T>(subscribe: (onChange: () => void) => () => void, get: () => T): T;
interface SvelteStore<T> {
  subscribe(run: (value: T) => void, invalidate?: () => void): () => void;
}
interface Total {
  total: number;
}

const totals = follow<Total>("http://localhost:8080", "totals", { token: async () => "token" });
const { rows, list } = useSyncExternalStore(totals.subscribe, totals.getSnapshot);

export const store: SvelteStore<Snapshot<Total>> = totals;
export const total: number | undefined = rows.get("ada")?.total;
export const first: number | undefined = list[0]?.total;
await totals.reached({ t: 1767225600, i: 3 }, { timeout: 1000 });
// @ts-expect-error A snapshot is read-only.
rows.clear();
