// Data that outlives sandboxes.
import { Client } from "./client.js";
import { Files } from "./files.js";
import type * as models from "./models.js";

/** A named disk. Sandboxes get it by volumes: ["NAME:/path"], and files reaches it without one. */
export class Volume {
  readonly id: string;
  readonly name: string;
  readonly files: Files;
  readonly #client: Client;

  private constructor(client: Client, volume: models.Volume) {
    this.#client = client;
    this.id = volume.id;
    this.name = volume.name;
    this.files = new Files(client, `volume:${volume.id}`);
  }

  static async create(name: string, options: { sizeMib?: number; client?: Client } = {}): Promise<Volume> {
    const { sizeMib, client = Client.default() } = options;
    return new Volume(client, await client.api.createVolume({ name, size_mib: sizeMib }));
  }

  static async get(name: string, { client = Client.default() }: { client?: Client } = {}): Promise<Volume> {
    return new Volume(client, await client.api.getVolume({ id: name }));
  }

  static async *list({ client = Client.default() }: { client?: Client } = {}): AsyncGenerator<Volume> {
    for await (const volume of client.api.iterVolumes()) yield new Volume(client, volume);
  }

  info(): Promise<models.Volume> {
    return this.#client.api.getVolume({ id: this.id });
  }

  async resize(sizeMib: number): Promise<void> {
    await this.#client.api.resizeVolume({ id: this.id, size_mib: sizeMib });
  }

  delete(): Promise<void> {
    return this.#client.api.deleteVolume({ id: this.id });
  }
}
