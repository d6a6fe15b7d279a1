// A sandbox, and what one does with it.
/// <reference lib="esnext.disposable" preserve="true" />
import type { Input } from "./api.js";
import { Client } from "./client.js";
import { Egress } from "./egress.js";
import { AirlockError, InvalidArgumentError, LimitError, NotFoundError } from "./errors.js";
import { Files } from "./files.js";
import type * as models from "./models.js";
import { Process, type WaitOptions } from "./processes.js";
import type { Result } from "./results.js";
import { duration } from "./wire.js";

export interface CreateOptions {
  template?: string;
  /** It reaches only what these rules and its secrets name. */
  allow?: string[];
  deny?: string[];
  /** Names, or from variables to names. */
  secrets?: string[] | Record<string, string>;
  /** Each is "NAME:/path" or "NAME:/path:ro". */
  volumes?: string[];
  env?: Record<string, string>;
  labels?: Record<string, string>;
  name?: string;
  fromSnapshot?: string;
  cpus?: number;
  memoryMib?: number;
  diskMib?: number;
  /** Has it deleted after this long. */
  ttlMs?: number;
  /** Has a request that no rule covers wait for approval. */
  ask?: boolean;
  /** Any other fields of the API's request. */
  more?: Input<models.CreateSandboxRequest>;
  client?: Client;
}

/** Shell text, or a program and its arguments. */
type Command = string | string[];

export interface CommandOptions {
  env?: Record<string, string>;
  cwd?: string;
  user?: string;
  /** After this long it is killed, with all that it started. */
  timeoutMs?: number;
}

export interface RunOptions extends CommandOptions, WaitOptions {
  stdin?: string | Uint8Array;
}

function requestFor(command: Command, { env, cwd, user, timeoutMs }: CommandOptions): Input<models.StartProcessRequest> {
  return { ...(typeof command === "string" ? { command } : { argv: command }), env, cwd, user, timeout: duration(timeoutMs) };
}

function readMount(text: string): Input<models.VolumeMount> {
  const match = /^([^:]+):(\/[^:]*)(?::(ro|rw))?$/i.exec(text);
  if (!match) throw new InvalidArgumentError(`volumes: want NAME:/PATH or NAME:/PATH:ro, not "${text}"`);
  return { volume: match[1], path: match[2], read_only: match[3]?.toLowerCase() === "ro" };
}

/** A microVM. Under `await using`, it is deleted on leaving. */
export class Sandbox {
  readonly id: string;
  readonly files: Files;
  readonly egress: Egress;

  private constructor(
    readonly client: Client,
    sandbox: models.Sandbox,
  ) {
    this.id = sandbox.id;
    this.files = new Files(client, this.id);
    this.egress = new Egress(client.api, this.id);
  }

  /** Returns once it is ready for commands. */
  static async create(options: CreateOptions = {}): Promise<Sandbox> {
    const { client = Client.default(), template, allow, deny, secrets, env, labels, name, cpus, ask } = options;
    const sandbox = await client.api.createSandbox({
      template,
      egress: { allow, deny },
      secrets: Array.isArray(secrets) ? Object.fromEntries(secrets.map((secret) => [secret, secret])) : secrets,
      volumes: options.volumes?.map(readMount),
      env,
      labels,
      name,
      from_snapshot: options.fromSnapshot,
      cpus,
      memory_mib: options.memoryMib,
      disk_mib: options.diskMib,
      ttl: duration(options.ttlMs),
      ask,
      ...options.more,
    });
    return new Sandbox(client, sandbox);
  }

  static async get(idOrName: string, { client = Client.default() }: { client?: Client } = {}): Promise<Sandbox> {
    return new Sandbox(client, await client.api.getSandbox({ id: idOrName }));
  }

  /** Goes through those that have all the labels, oldest first. */
  static async *list(labels: Record<string, string> = {}, options: { client?: Client } = {}): AsyncGenerator<Sandbox> {
    const { client = Client.default() } = options;
    const label = Object.entries(labels).map(([key, value]) => `${key}=${value}`);
    for await (const sandbox of client.api.iterSandboxes({ label })) yield new Sandbox(client, sandbox);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.delete();
  }

  /** Does nothing if it is gone already. */
  async delete(): Promise<void> {
    try {
      await this.client.api.deleteSandbox({ id: this.id });
    } catch (error) {
      if (!(error instanceof NotFoundError)) throw error;
    }
  }

  info(): Promise<models.Sandbox> {
    return this.client.api.getSandbox({ id: this.id });
  }

  /** Runs a command to its end. A failure is in the result, and is not thrown. An abort, or a callback that throws, kills it. */
  run(command: Command, options: RunOptions = {}): Promise<Result> {
    return new Process(this.client, this.id).runToEnd(requestFor(command, options), options);
  }

  /** Starts a command in the background. The sandbox keeps only the end of its output. */
  start(command: Command, options: CommandOptions & { openStdin?: boolean } = {}): Promise<Process> {
    return this.#start({ ...requestFor(command, options), open_stdin: options.openStdin });
  }

  /** Starts a shell, or a command, on a terminal. All its output is stdout. */
  terminal(options: CommandOptions & { command?: Command; columns?: number; rows?: number } = {}): Promise<Process> {
    const { command = ["bash", "-l"], columns = 80, rows = 24 } = options;
    return this.#start({ ...requestFor(command, options), open_stdin: true, terminal: { columns, rows } });
  }

  async #start(request: Input<models.StartProcessRequest>): Promise<Process> {
    return new Process(this.client, this.id, await this.client.api.startProcess({ ...request, sandbox_id: this.id }));
  }

  /** Finds a process that was started before, by any program. */
  async process(processId: string): Promise<Process> {
    return new Process(this.client, this.id, await this.client.api.getProcess({ sandbox_id: this.id, process_id: processId }));
  }

  /** A link to its web server, with a token that opens only that port. It lasts an hour by default. */
  async previewUrl(port: number, { ttlMs }: { ttlMs?: number } = {}): Promise<string> {
    let domain = (await this.client.api.getServer()).preview_domain;
    const token = await this.client.api.createToken({ sandbox_id: this.id, port, ttl: duration(ttlMs) });
    const api = this.client.transport.url;
    if (api.port && !domain.includes(":")) domain += `:${api.port}`;
    return `${api.protocol}//${port}-${this.id}.${domain}/?airlock_token=${token.secret}`;
  }

  /** Starts copies that carry on from this instant, with its processes. If one fails, none is kept. */
  async fork(count = 1, { env }: { env?: Record<string, string> } = {}): Promise<Sandbox[]> {
    const answers = (await this.client.api.forkSandbox({ id: this.id, count, env })).children;
    const children = answers.flatMap(({ sandbox }) => (sandbox ? [new Sandbox(this.client, sandbox)] : []));
    const problem = answers.find((answer) => answer.problem)?.problem;
    if (!problem) return children;
    await Promise.all(children.map((child) => child.delete()));
    const kind = ["NO_CAPACITY", "QUOTA_EXCEEDED", "LIMIT_REACHED"].includes(problem.reason) ? LimitError : AirlockError;
    throw new kind(problem.message, problem.reason, problem.outcome_unknown);
  }

  /** Saves its memory and disk, and returns the id for rollback and fromSnapshot. */
  async snapshot(name?: string): Promise<string> {
    return (await this.client.api.createSnapshot({ sandbox_id: this.id, name })).id;
  }

  async rollback(snapshot: string): Promise<void> {
    await this.client.api.rollbackSandbox({ id: this.id, snapshot });
  }

  async pause(): Promise<void> {
    await this.client.api.pauseSandbox({ id: this.id });
  }

  async suspend(): Promise<void> {
    await this.client.api.suspendSandbox({ id: this.id });
  }

  async resume(): Promise<void> {
    await this.client.api.resumeSandbox({ id: this.id });
  }

  async restart(): Promise<void> {
    await this.client.api.restartSandbox({ id: this.id });
  }

  async commitVolumes(): Promise<void> {
    await this.client.api.commitVolumes({ sandbox_id: this.id });
  }
}
