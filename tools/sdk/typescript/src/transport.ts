// Makes HTTP calls, and repeats those that fail under one idempotency key.
// It does without fetch, which gives up on an answer after five minutes, and keeps uploads in memory.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import https from "node:https";

import { Backoff, type Fields, broken, concat, errorOf, fill, flatten, parseEvents } from "./wire.js";

export interface CallOptions {
  /** Ends the wait. What the call has begun on the server may go on. */
  signal?: AbortSignal;
}

export type Content = string | Uint8Array | AsyncIterable<Uint8Array>;

interface Request extends CallOptions {
  method: string;
  path: string;
  query?: object;
  content?: Content;
  key?: string;
  /** How many milliseconds the server may be silent for. Default: any number. */
  silence?: number;
}

// A stream of events has a heartbeat every 15 seconds.
const eventSilence = 60_000;

/** The connections to one server. */
export class Transport {
  readonly #agent: http.Agent;
  readonly #apiKey: string;
  readonly #retryFor: number;

  /** @internal */
  constructor(
    readonly url: URL,
    apiKey: string,
    ca: Buffer | undefined,
    retryFor: number,
  ) {
    this.#agent = url.protocol === "https:" ? new https.Agent({ keepAlive: true, ca }) : new http.Agent({ keepAlive: true });
    this.#apiKey = apiKey;
    this.#retryFor = retryFor;
  }

  close(): void {
    this.#agent.destroy();
  }

  /** @internal */
  backoff(options?: CallOptions): Backoff {
    return new Backoff(this.#retryFor, options?.signal);
  }

  /** @internal One try, which gives the body of a good answer. */
  async *open(request: Request): AsyncGenerator<Uint8Array> {
    const url = new URL(this.url.href.replace(/\/$/, "") + request.path);
    url.search = new URLSearchParams(flatten(request.query ?? {})).toString();
    const headers = { Authorization: `Bearer ${this.#apiKey}`, ...(request.key && { "Idempotency-Key": request.key }) };
    const call = (url.protocol === "https:" ? https : http).request(url, {
      method: request.method,
      headers,
      agent: this.#agent,
      signal: request.signal,
    });
    call.on("error", () => {}); // The answer's body reports those that come once it has begun.
    call.on("socket", (socket) => socket.setKeepAlive(true, 30_000));
    if (request.silence) call.setTimeout(request.silence, () => call.destroy(new Error("it has long been silent")));
    let sourceError: unknown;
    let answer: http.IncomingMessage | undefined;
    let refusal: Buffer;
    writeBody(call, request.content).catch((error) => {
      sourceError = error;
      call.destroy(error);
    });
    try {
      [answer] = (await once(call, "response")) as [http.IncomingMessage];
      if (answer.statusCode === 200) {
        for await (const piece of answer) {
          // While our own reader is busy, the silence is not the server's.
          if (!answer.complete) call.setTimeout(0);
          yield piece;
          if (!answer.complete) call.setTimeout(request.silence ?? 0);
        }
        return;
      }
      refusal = await concat(answer);
    } catch (error) {
      request.signal?.throwIfAborted();
      // Node's iterator drops what came just before a cut, which may be the event that says why.
      const unread = answer?.statusCode === 200 && answer.read();
      if (unread) yield unread;
      throw sourceError ?? broken(error as Error);
    } finally {
      if (!answer?.complete || !call.writableEnded) call.destroy();
    }
    throw errorOf(url.host, answer.statusCode ?? 0, refusal.toString());
  }

  /** @internal Tries until it has an answer in JSON. content gives the body anew for each try. */
  async send<Answer>(request: Request, content?: () => Content, backoff = this.backoff(request)): Promise<Answer> {
    const key = request.method === "GET" ? undefined : randomUUID();
    for (;;) {
      try {
        return JSON.parse((await concat(this.open({ ...request, key, content: content?.() }))).toString());
      } catch (error) {
        await backoff.after(error);
      }
    }
  }

  /** @internal Calls a JSON route. body is the field that is sent as the body: "*" for all, or "" for none. */
  call<Answer>(method: string, route: string, body: string, request: object, options?: CallOptions): Promise<Answer> {
    const fields: Fields = { ...request };
    const path = fill(route, fields);
    const signal = options?.signal;
    if (body === "") return this.send({ method, path, query: fields, signal });
    if (body === "*") return this.send({ method, path, signal }, () => JSON.stringify(fields));
    const { [body]: payload, ...query } = fields;
    return this.send({ method, path, query, signal }, () => JSON.stringify(payload ?? {}));
  }

  /** @internal */
  async *pages<Item>(route: string, items: string, request: object, options?: CallOptions): AsyncGenerator<Item> {
    const fields: Fields = { ...request };
    do {
      const page = await this.call<Fields>("GET", route, "", fields, options);
      yield* page[items] as Item[];
      fields.page_token = page.next_page_token;
    } while (fields.page_token);
  }

  /** @internal One try at a stream of server-sent events. */
  events<Event>(request: Request): AsyncIterable<Event> {
    return parseEvents(this.open({ ...request, silence: eventSilence }));
  }
}

/** Fails only if the content does. It stops once the call has ended. */
async function writeBody(call: http.ClientRequest, content?: Content): Promise<void> {
  if (content === undefined || typeof content === "string" || content instanceof Uint8Array) {
    call.end(content);
    return;
  }
  let wake = () => {};
  call.on("drain", () => wake()).on("close", () => wake());
  // A source is left untouched until there is a connection, so that it can serve for the next try.
  call.on("socket", (socket) => (socket.connecting ? socket.once("connect", () => wake()) : wake()));
  await new Promise<void>((resolve) => (wake = resolve));
  if (call.destroyed) return;
  for await (const piece of content) {
    if (call.destroyed) return;
    if (!call.write(piece)) await new Promise<void>((resolve) => (wake = resolve));
  }
  call.end();
}
