// The parts of a call that open no connection.
import { setTimeout as sleep } from "node:timers/promises";

import { AirlockError, InvalidArgumentError, UnavailableError, fromStatus } from "./errors.js";

export type Fields = Record<string, unknown>;

/** Moves the fields that a route names into its path. */
export function fill(route: string, fields: Fields): string {
  return route.replace(/\{(\w+)\}/g, (_, name: string) => {
    const value = String(fields[name] ?? "");
    // These would lead to another route.
    if (["", ".", ".."].includes(value)) throw new InvalidArgumentError(`${name}: want an id or a name, not "${value}"`);
    delete fields[name];
    return encodeURIComponent(value);
  });
}

/** Gives fields as a query has them. */
export function flatten(fields: object, prefix = ""): [string, string][] {
  return Object.entries(fields).flatMap(([name, value]): [string, string][] => {
    if (value === undefined || value === null) return [];
    if (Array.isArray(value)) return value.map((item) => [prefix + name, String(item)]);
    return typeof value === "object" ? flatten(value, `${prefix}${name}.`) : [[prefix + name, String(value)]];
  });
}

export function duration(millis: number | undefined): string | undefined {
  return millis === undefined ? undefined : `${(millis / 1000).toFixed(3)}s`;
}

export function errorOf(host: string, status: number, body: string): AirlockError {
  try {
    return fromStatus(JSON.parse(body));
  } catch {
    const kind = [502, 503, 504].includes(status) ? UnavailableError : AirlockError;
    return new kind(`${host} answered ${status}, and not as Airlock does; check AIRLOCK_URL`, "", true);
  }
}

/** The error for a connection that has failed. */
export function broken(cause: Error & { code?: string }): UnavailableError {
  const unsent = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN"].includes(cause.code ?? "");
  const what = unsent ? "cannot be reached (check AIRLOCK_URL)" : "broke the connection";
  return Object.assign(new UnavailableError(`the server ${what}: ${cause.message || cause.code}`, "", !unsent), { cause });
}

const maxRenewals = 10;

/** Waits before each further try, until there have been failures for too long. */
export class Backoff {
  tries = 0;
  #firstFailure?: number;
  #lastFailure = performance.now();
  #renewals = 0;
  #delay = 50;
  #outcomeUnknown = false;

  constructor(
    private readonly patience: number,
    private readonly signal?: AbortSignal,
  ) {}

  /** Starts afresh, once there has been progress. */
  reset(): void {
    this.#firstFailure = undefined;
    this.#delay = 50;
  }

  /** Throws the error, unless the call is worth repeating. */
  async after(error: unknown): Promise<void> {
    this.tries++;
    this.signal?.throwIfAborted();
    if (!(error instanceof AirlockError)) throw error;
    const now = performance.now();
    // A try that ran for long, such as a large download, was no part of the outage before it.
    if (error.outcomeUnknown && now - this.#lastFailure > this.patience && this.#renewals++ < maxRenewals) this.reset();
    this.#firstFailure ??= now;
    this.#lastFailure = now;
    // An earlier try may have had an effect, though this one has had none.
    error.outcomeUnknown = this.#outcomeUnknown ||= error.outcomeUnknown;
    const tooSoon = error.reason === "RATE_LIMITED";
    if (!(error instanceof UnavailableError || tooSoon) || now - this.#firstFailure >= this.patience) throw error;
    this.#delay = tooSoon ? 1000 : Math.min(2 * this.#delay, 2000);
    await sleep(this.#delay * (0.8 + 0.4 * Math.random()), undefined, { signal: this.signal });
  }
}

/** Reads the server-sent events of Airlock, each of which has one line of JSON. */
export async function* parseEvents<Event>(pieces: AsyncIterable<Uint8Array>): AsyncGenerator<Event> {
  const decoder = new TextDecoder();
  let rest = "";
  let isError = false;
  for await (const piece of pieces) {
    const lines = (rest + decoder.decode(piece, { stream: true })).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("event: ")) isError = line === "event: error";
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (isError) throw fromStatus(event);
      yield event;
    }
  }
}

export async function concat(pieces: AsyncIterable<Uint8Array>): Promise<Buffer> {
  const all = [];
  for await (const piece of pieces) all.push(piece);
  return Buffer.concat(all);
}
