// The files of a sandbox or a volume.
import { randomUUID } from "node:crypto";
import { createReadStream, createWriteStream } from "node:fs";
import { rename, rm, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";

import type { Client } from "./client.js";
import { AirlockError, LimitError, hasReason } from "./errors.js";
import type * as models from "./models.js";
import type { CallOptions, Content } from "./transport.js";
import { concat, fill } from "./wire.js";

export interface FileOptions extends CallOptions {
  /** Owns what the call creates. A relative path starts at that user's home. */
  user?: string;
}

export interface ReadOptions extends FileOptions {
  /** A larger file is an error. Default: 256 MiB into memory, and any size onto disk. */
  maxBytes?: number;
}

const maxReadBytes = 256 << 20;
// A read of a file that blocks, such as a device, is given up after this long.
const silence = 300_000;

/** An entry of a folder. */
export interface FileInfo {
  name: string;
  path: string;
  type: models.FileInfoType;
  size: number;
  mode: number;
  modified: Date;
  linkTarget: string;
}

function infoOf(info: models.FileInfo): FileInfo {
  return {
    name: info.name,
    path: info.path,
    type: info.type,
    size: Number(info.size_bytes),
    mode: parseInt(info.mode, 8),
    modified: new Date(info.modify_time ?? 0),
    linkTarget: info.link_target,
  };
}

/** Gives the content for each try. A stream serves only until one has begun to read it. */
function repeatable(content: Content): () => Content {
  if (typeof content === "string" || content instanceof Uint8Array) return () => content;
  let begun = false;
  async function* pieces(source: AsyncIterable<Uint8Array>) {
    begun = true;
    yield* source;
  }
  return () => {
    if (begun) throw new AirlockError("the upload broke off, and its source cannot be read again", "", true);
    return pieces(content);
  };
}

async function* piecesOf(path: string): AsyncGenerator<Uint8Array> {
  yield* createReadStream(path, { highWaterMark: 1 << 20 });
}

async function* atMost(maxBytes: number, path: string, pieces: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  let size = 0;
  for await (const piece of pieces) {
    size += piece.length;
    if (size > maxBytes) throw new LimitError(`${path} has more than ${maxBytes} bytes; raise maxBytes, or use stream`, "TOO_LARGE");
    yield piece;
  }
}

/** Calls have root's rights. */
export class Files {
  readonly #client: Client;
  readonly #owner: string;
  readonly #path: string;

  /** @internal */
  constructor(client: Client, owner: string) {
    this.#client = client;
    this.#owner = owner;
    this.#path = fill("/v1/sandboxes/{owner}/files", { owner });
  }

  /** Has use take a file from its start, as often as it breaks off. */
  async #readWhole<T>(path: string, options: ReadOptions, use: (pieces: AsyncIterable<Uint8Array>) => Promise<T>): Promise<T> {
    const { user, signal, maxBytes = maxReadBytes } = options;
    const { transport } = this.#client;
    const backoff = transport.backoff({ signal });
    for (;;) {
      try {
        return await use(atMost(maxBytes, path, transport.open({ method: "GET", path: this.#path, query: { path, user }, signal, silence })));
      } catch (error) {
        await backoff.after(error);
      }
    }
  }

  read(path: string, options: ReadOptions = {}): Promise<Uint8Array> {
    return this.#readWhole(path, options, concat);
  }

  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return (await this.#readWhole(path, options, concat)).toString();
  }

  /** Reads a file in pieces. A cut after the first is an error, since the file may have changed. */
  stream(path: string, options: FileOptions & { offset?: number; length?: number } = {}): AsyncIterable<Uint8Array> {
    const { user, offset, length, signal } = options;
    return this.#stream(this.#path, { path, user, offset, length }, signal);
  }

  async *#stream(path: string, query: object, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
    const { transport } = this.#client;
    const backoff = transport.backoff({ signal });
    for (let begun = false; ; ) {
      try {
        for await (const piece of transport.open({ method: "GET", path, query, signal, silence })) {
          begun = true;
          yield piece;
        }
        return;
      } catch (error) {
        if (begun) throw error;
        await backoff.after(error);
      }
    }
  }

  /** Copies a file of any size to this machine. What was at that place stays until the copy is whole. */
  async download(path: string, to: string, options: ReadOptions = {}): Promise<void> {
    await this.#readWhole(path, { ...options, maxBytes: options.maxBytes ?? Infinity }, async (pieces) => {
      const partial = join(dirname(to), `.${randomUUID()}.part`);
      const file = createWriteStream(partial);
      const closed = new Promise<void>((resolve) => file.once("close", resolve));
      try {
        await pipeline(pieces, file);
        await rename(partial, to);
      } finally {
        await closed; // After an early failure, it may not even have been made yet.
        await rm(partial, { force: true });
      }
    });
  }

  async #put(path: string, content: () => Content, { user, mode, signal }: FileOptions & { mode?: number }): Promise<FileInfo> {
    const query = { path, user, mode: mode?.toString(8) };
    return infoOf(await this.#client.transport.send({ method: "PUT", path: this.#path, query, signal }, content));
  }

  /** Makes the folders above a file, and replaces it whole or not at all. */
  write(path: string, data: Content, options: FileOptions & { mode?: number } = {}): Promise<FileInfo> {
    return this.#put(path, repeatable(data), options);
  }

  /** Copies a file of any size from this machine, with its mode. */
  async upload(source: string, path: string, options: FileOptions = {}): Promise<FileInfo> {
    const mode = (await stat(source)).mode & 0o777;
    return this.#put(path, () => piecesOf(source), { ...options, mode });
  }

  /** Reads a folder as a tar archive. The sandbox chooses what is in it, so unpack it with care. */
  readArchive(path: string, { user, signal }: FileOptions = {}): AsyncIterable<Uint8Array> {
    return this.#stream(`${this.#path}/archive`, { path, user }, signal);
  }

  /** Unpacks a tar archive into a folder. */
  async writeArchive(path: string, tar: Uint8Array | AsyncIterable<Uint8Array>, { user, signal }: FileOptions = {}): Promise<void> {
    await this.#client.transport.send({ method: "PUT", path: `${this.#path}/archive`, query: { path, user }, signal }, repeatable(tar));
  }

  async stat(path: string, options: FileOptions = {}): Promise<FileInfo> {
    return infoOf(await this.#client.api.statFile({ sandbox_id: this.#owner, path, user: options.user }, options));
  }

  async exists(path: string, options: FileOptions = {}): Promise<boolean> {
    try {
      await this.stat(path, options);
      return true;
    } catch (error) {
      if (hasReason(error, "FILE_NOT_FOUND")) return false;
      throw error;
    }
  }

  /** Goes through a folder, by name. */
  async *list(path: string, options: FileOptions = {}): AsyncGenerator<FileInfo> {
    for await (const info of this.#client.api.iterFiles({ sandbox_id: this.#owner, path, user: options.user }, options)) {
      yield infoOf(info);
    }
  }

  /** Makes a folder and those above it, unless it is there. */
  async mkdir(path: string, options: FileOptions & { mode?: number } = {}): Promise<void> {
    const { user, mode } = options;
    await this.#client.api.makeFolder({ sandbox_id: this.#owner, path, user, mode: mode?.toString(8) }, options);
  }

  async move(path: string, to: string, options: FileOptions & { overwrite?: boolean } = {}): Promise<void> {
    const { user, overwrite } = options;
    await this.#client.api.moveFile({ sandbox_id: this.#owner, path, destination: to, user, overwrite }, options);
  }

  remove(path: string, options: FileOptions & { recursive?: boolean; missingOk?: boolean } = {}): Promise<void> {
    const { user, recursive, missingOk } = options;
    return this.#client.api.removeFile({ sandbox_id: this.#owner, path, user, recursive, allow_missing: missingOk }, options);
  }

  /** Follows changes, from the event STARTED on. A cut is an error, since changes may have been missed. */
  watch(path: string, { user, recursive, signal }: FileOptions & { recursive?: boolean } = {}): AsyncIterable<models.FileEvent> {
    return this.#client.transport.events({ method: "GET", path: `${this.#path}/watch`, query: { path, user, recursive }, signal });
  }
}
