export interface Options {
  /**
   * A bearer token, or a function that gives the present user's. `follow` calls it before each connection and
   * each new snapshot, and every five seconds, and drops the rows when it gives another user's token or none.
   */
  token?: string | null | (() => string | null | Promise<string | null>);
  /** Which partition to read, if the token or the view allows several. */
  partition?: string;
  /** Ask for news every so many milliseconds, rather than hold a connection open. */
  poll?: number;
  /** Milliseconds of silence after which the connection counts as lost. The default is 40,000. */
  patience?: number;
  /** The most rows in a page. The default is 1,000. */
  limit?: number;
}

export interface PageOptions extends Options {
  /** The `version` of a page, or `"now"` to skip the rows that exist. */
  since?: string;
  signal?: AbortSignal;
}

export type State = "building" | "ok" | "errored" | "cycle" | "paused" | "unserved";

export interface Page<Row> {
  version: string;
  /** Drop your copy before you apply this page. */
  reset: boolean;
  has_more: boolean;
  state: State;
  changed: { key: string; seq: number; value: Row }[];
  deleted: string[];
  /** The deleted rows, each with the value that its key was made from, or null if the stored row lacked that. */
  tombstones: { key: string | null; seq: number; identity: any }[];
  as_of: { $timestamp: Time } | null;
  order: Order | null;
}

/** A cluster time. The `Timestamp` of MongoDB's driver is one. */
export interface Time {
  t: number;
  i: number;
}

/** A cluster time as the driver gives it, as JSON has it, or as the text `"SECONDS.INCREMENT"`. */
export type OperationTime = Time | { $timestamp: Time | string } | string;

/** A view's last `$sort`. */
export interface Order {
  sort: [path: string, direction: 1 | -1][];
  collation: {
    locale: string;
    strength?: number;
    caseLevel?: boolean;
    caseFirst?: "upper" | "lower" | "off";
    numericOrdering?: boolean;
    alternate?: "non-ignorable" | "shifted";
  } | null;
}

/** Never changes. A row that has not changed is the same object in the next snapshot. */
export interface Snapshot<Row> {
  readonly rows: ReadonlyMap<string, Row>;
  /** The same rows in the order of the view's last `$sort`, and otherwise by `_id`. */
  readonly list: readonly Row[];
  /** Whether the rows are a whole result that is being kept current. Otherwise they are stale. */
  readonly live: boolean;
  /** The view's state when the daemon last told it, or null before the first answer. */
  readonly state: State | null;
  /** Why the view cannot be followed, until it can again. */
  readonly error: Error | null;
}

/** A Svelte store, and the two arguments of React's `useSyncExternalStore`. */
export interface Copy<Row> {
  /** Calls `listener` at once and after each change, until the function that it returns is called. */
  subscribe: (listener: (snapshot: Snapshot<Row>) => void) => () => void;
  getSnapshot: () => Snapshot<Row>;
  /**
   * Resolves once the subscribers have a snapshot with the writes up to `operationTime`. It rejects if the view
   * has stopped, or after `timeout` milliseconds, by default 30,000.
   */
  reached: (operationTime: OperationTime, options?: { timeout?: number }) => Promise<void>;
}

/** The daemon, or a proxy in front of it, answered with an error. */
export class Refusal extends Error {
  constructor(message: string, status: number, code: string | null, retryAfter: number);
  status: number;
  /** The answer's `error_code`. */
  code: string | null;
  /** The seconds in its `Retry-After`, or 0. */
  retryAfter: number;
}

/**
 * A copy of a view, which is kept current for as long as it has a subscriber. Copies with the same daemon and
 * token share one connection, and those of views that are `together` change in the same tick.
 */
export function follow<Row = Record<string, any>>(daemon: string | URL, view: string, options?: Options): Copy<Row>;

/** The pages of one connection. It ends when the daemon ends the stream, and throws when that fails. */
export function pages<Row = Record<string, any>>(
  daemon: string | URL,
  view: string,
  options?: PageOptions,
): AsyncGenerator<Page<Row>, void, void>;

/** Reads the daemon's JSON, with a `bigint` for each integer beyond 2^53 and a `Date` for each date. */
export function parse(text: string): any;
