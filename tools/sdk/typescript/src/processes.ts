// Processes in a sandbox, whose output is followed through cuts.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import type { Input } from "./api.js";
import type { Client } from "./client.js";
import { AirlockError, hasReason } from "./errors.js";
import type * as models from "./models.js";
import { type Output, Result, newDecoder } from "./results.js";
import type { CallOptions } from "./transport.js";
import { broken, fill } from "./wire.js";

export interface WaitOptions extends CallOptions {
  /** These get output as it comes. A promise that they return is awaited. */
  onStdout?: (text: string) => unknown;
  onStderr?: (text: string) => unknown;
  /** How much of each stream the result keeps. Default: 64 MiB. */
  maxOutputBytes?: number;
}

const streams = ["stdout", "stderr"] as const;
const noBytes = new Uint8Array();

/** A command in a sandbox. It runs on if this object, or this program, goes away. */
export class Process {
  readonly #client: Client;
  #id: string;
  /** How much input it has taken. After a failed write that is not known. */
  #inputBytes?: number;
  /** That of the first output that has not been given out. */
  #position: models.Position | null = null;
  #decoders = { stdout: newDecoder(), stderr: newDecoder() };
  #end?: { exit: models.Exit; refused: models.Refusal[] };

  /** @internal */
  constructor(
    client: Client,
    readonly sandboxId: string,
    process?: models.Process,
  ) {
    this.#client = client;
    this.#id = process?.id ?? "";
    this.#inputBytes = Number(process?.input_bytes ?? 0);
  }

  get id(): string {
    return this.#id;
  }

  get #names() {
    return { sandbox_id: this.sandboxId, process_id: this.#id };
  }

  #path(rest: string): string {
    return fill("/v1/sandboxes/{sandbox_id}/processes/{process_id}", this.#names) + rest;
  }

  /** Starts the command first, if it has the request for that. */
  async *#follow({ signal }: CallOptions, start?: string, onStarted?: () => void): AsyncGenerator<Output> {
    const { transport } = this.#client;
    const key = randomUUID();
    const backoff = transport.backoff({ signal });
    while (!this.#end) {
      const request = this.#id
        ? { method: "GET", path: this.#path("/output"), query: this.#position ?? {} }
        : { method: "POST", path: fill("/v1/sandboxes/{sandbox_id}/exec/stream", this.#names), content: start, key };
      try {
        for await (const event of transport.events<models.ProcessEvent>({ ...request, signal })) {
          backoff.reset();
          this.#position = event.next;
          if (event.started && !this.#id) {
            this.#id = event.started.id;
            onStarted?.();
          }
          yield* this.#outputsOf(event);
        }
        if (!this.#end) throw broken(new Error("the answer ended early"));
      } catch (error) {
        if (this.#id && error instanceof AirlockError) Object.assign(error, { processId: this.#id, outcomeUnknown: true });
        if (!this.#end) await backoff.after(error);
      }
    }
  }

  #outputsOf(event: models.ProcessEvent): Output[] {
    if (event.gap) {
      this.#decoders = { stdout: newDecoder(), stderr: newDecoder() };
      return [{ stream: "gap", data: noBytes, text: "", missedBytes: Number(event.gap.missed_bytes) }];
    }
    if (event.exit) {
      this.#end = { exit: event.exit, refused: event.refused };
      const unfinished = streams.map((stream) => ({ stream, data: noBytes, text: this.#decoders[stream].decode(), missedBytes: 0 }));
      return unfinished.filter((output) => output.text);
    }
    return streams.flatMap((stream) => {
      const piece = event[stream];
      if (!piece) return [];
      const data = Buffer.from(piece.data, "base64");
      return [{ stream, data, text: this.#decoders[stream].decode(data, { stream: true }), missedBytes: 0 }];
    });
  }

  /** Follows its output to its end, from where this object last left off. */
  output(options: CallOptions = {}): AsyncIterable<Output> {
    return this.#follow(options);
  }

  /** Waits for its end. The result has the output that output() has not given out. */
  wait(options: WaitOptions = {}): Promise<Result> {
    return this.#collect(this.#follow(options), options);
  }

  async #collect(outputs: AsyncIterable<Output>, { onStdout, onStderr, maxOutputBytes = 64 << 20 }: WaitOptions): Promise<Result> {
    const kept = { stdout: [] as Uint8Array[], stderr: [] as Uint8Array[] };
    const room = { stdout: maxOutputBytes, stderr: maxOutputBytes };
    let truncated = false;
    let missed = 0;
    for await (const { stream, data, text, missedBytes } of outputs) {
      missed += missedBytes;
      truncated ||= stream === "gap" || data.length > room[stream];
      if (stream === "gap") continue;
      if (room[stream] > 0) kept[stream].push(data.subarray(0, room[stream]));
      room[stream] = Math.max(0, room[stream] - data.length);
      if (text) await (stream === "stdout" ? onStdout : onStderr)?.(text);
    }
    const { exit, refused } = this.#end!;
    return new Result(exit, Buffer.concat(kept.stdout), Buffer.concat(kept.stderr), truncated, missed, refused);
  }

  /** @internal Starts it in the call that reads its output, so that a slow reader slows it and misses nothing. */
  async runToEnd(request: Input<models.StreamExecRequest>, options: WaitOptions & { stdin?: string | Uint8Array }): Promise<Result> {
    const { stdin = "", signal } = options;
    let feeding: Promise<void> | undefined;
    let reading = true;
    const killed = () => this.kill().then(() => true, () => false);
    const feed = async () => {
      try {
        await this.write(stdin, { close: true, signal });
      } catch (error) {
        // It would wait for the rest for ever.
        while (reading && !(await killed())) await sleep(1000);
        throw error;
      }
    };
    const onStarted = () => {
      feeding = stdin.length > 0 ? feed() : undefined;
      feeding?.catch(() => {}); // It is awaited below, unless reading fails first.
    };
    const start = JSON.stringify({ ...request, open_stdin: stdin.length > 0 });
    let result: Result;
    try {
      result = await this.#collect(this.#follow(options, start, onStarted), options);
    } catch (error) {
      // The call is aborted or a callback has failed, and nobody has its id.
      if (this.#id && !(error instanceof AirlockError && error.processId)) await killed();
      throw error;
    } finally {
      reading = false;
    }
    await feeding;
    return result;
  }

  /** Sends input, or keys to its terminal. If nothing else writes to it, each byte arrives once, even through a cut. */
  async write(data: string | Uint8Array, { close = false, signal }: CallOptions & { close?: boolean } = {}): Promise<void> {
    const { transport } = this.#client;
    const request = { method: "POST", path: this.#path("/stdin"), query: { close }, signal };
    const whole = typeof data === "string" ? Buffer.from(data) : data;
    let before = this.#inputBytes;
    this.#inputBytes = undefined;
    before ??= Number((await this.info()).input_bytes);
    for (let taken = 0; ; ) {
      const backoff = transport.backoff({ signal });
      try {
        const answer = await transport.send<models.SendInputResponse>(request, () => whole.subarray(taken), backoff);
        this.#inputBytes = before + taken + Number(answer.written_bytes);
        return;
      } catch (error) {
        // The server answers so when an earlier try has brought only a part.
        if (!hasReason(error, "WRONG_STATE") || backoff.tries === 1) throw error;
        const now = Number((await this.info()).input_bytes) - before;
        if (now < taken || now > whole.length) throw error;
        taken = now;
      }
    }
  }

  closeStdin(): Promise<void> {
    return this.write("", { close: true });
  }

  /** Sends a signal to it, and to all that it started. */
  kill(signal = "KILL"): Promise<void> {
    return this.#client.api.signalProcess({ ...this.#names, signal });
  }

  resize(columns: number, rows: number): Promise<void> {
    return this.#client.api.resizeTerminal({ ...this.#names, size: { columns, rows } });
  }

  info(): Promise<models.Process> {
    return this.#client.api.getProcess(this.#names);
  }
}
