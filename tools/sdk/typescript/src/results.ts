// What commands give.
import { AirlockError } from "./errors.js";
import type * as models from "./models.js";

/** A piece of a process's output, or with the stream "gap", the place of some that is no longer kept. */
export interface Output {
  stream: "stdout" | "stderr" | "gap";
  data: Uint8Array;
  /** The same as text. A character that is split between two pieces is in the second. */
  text: string;
  missedBytes: number;
}

/** @internal It keeps a byte-order mark, which is part of the output. */
export function newDecoder() {
  return new TextDecoder("utf-8", { ignoreBOM: true });
}

/** How a command ended, and what it printed. */
export class Result {
  /** As in a shell: 128+n after signal n, 124 after a timeout, and 127 if the program was not found. */
  readonly exitCode: number;
  readonly stdout: string;
  readonly stderr: string;
  readonly timedOut: boolean;
  readonly oomKilled: boolean;

  constructor(
    exit: models.Exit,
    readonly stdoutBytes: Uint8Array,
    readonly stderrBytes: Uint8Array,
    /** Whether some output is left out. */
    readonly truncated: boolean,
    /** How much of it the sandbox no longer kept when it was asked. Callbacks have missed that too. */
    readonly missedBytes: number,
    /** The hosts that the sandbox was refused meanwhile, and the rules that would allow them. */
    readonly refused: models.Refusal[],
  ) {
    this.exitCode = exit.exit_code;
    this.timedOut = exit.timed_out;
    this.oomKilled = exit.oom_killed;
    this.stdout = newDecoder().decode(stdoutBytes);
    this.stderr = newDecoder().decode(stderrBytes);
  }

  /** Throws a CommandError unless the command succeeded. */
  check(): this {
    if (this.exitCode !== 0) throw new CommandError(this);
    return this;
  }
}

/** A command has ended with a status other than zero. */
export class CommandError extends AirlockError {
  constructor(readonly result: Result) {
    const refusals = result.refused.map((refusal) => `it was refused ${refusal.host}: ${refusal.reason}`);
    const lines = [`the command ended with status ${result.exitCode}`, result.stderr.slice(-1000).trim(), ...refusals];
    super(lines.filter(Boolean).join("\n"));
  }
}
