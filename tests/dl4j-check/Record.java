import static org.deeplearning4j.nn.conf.ConvolutionMode.Same;
import static org.deeplearning4j.nn.conf.ConvolutionMode.Truncate;

import java.io.File;
import java.nio.file.Files;
import java.util.*;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.api.NeuralNetwork;
import org.deeplearning4j.nn.conf.GradientNormalization;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.constraint.*;
import org.deeplearning4j.nn.conf.graph.AttentionVertex;
import org.deeplearning4j.nn.conf.graph.FrozenVertex;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.*;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayer;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayerWithBackprop;
import org.deeplearning4j.nn.conf.layers.recurrent.*;
import org.deeplearning4j.nn.gradient.DefaultGradient;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.layers.util.IdentityLayer;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.nn.updater.BaseMultiLayerUpdater;
import org.deeplearning4j.nn.updater.UpdaterBlock;
import org.deeplearning4j.nn.weights.WeightInit;
import org.deeplearning4j.nn.workspace.LayerWorkspaceMgr;
import org.deeplearning4j.optimize.api.BaseTrainingListener;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.learning.config.*;
import org.nd4j.linalg.lossfunctions.LossFunctions.LossFunction;
import org.nd4j.shade.jackson.databind.ObjectMapper;
import org.nd4j.shade.jackson.databind.node.ArrayNode;
import org.nd4j.shade.jackson.databind.node.ObjectNode;

/** Trains networks with constraints, or of the layers that DL4J builds on SameDiff, and records them in a folder. */
public class Record {
    static final ObjectMapper JSON = new ObjectMapper();
    static final int OUTPUTS = 2;
    static File folder;

    public static void main(String[] arguments) throws Exception {
        folder = new File(arguments[0]);
        write("samediff.json",
                run("self_attention", selfAttention(), 3, 4),
                // DL4J's forward pass through this layer fails, in its scatter_update op.
                run("learned_attention", learnedAttention()),
                run("recurrent_attention", recurrentAttention(), 3, 4),
                run("attention_vertex", attentionVertex(), 3, 4),
                run("vertex_normalization", vertexNormalization(), 2, 4),
                run("locally_connected_1d", locallyConnected1D(), 2, 9),
                run("locally_connected_2d", locallyConnected2D(), 2, 5, 4),
                run("capsules", capsules(true), 2, 3, 3),
                run("capsules_without_bias", capsules(false), 2, 3, 3));
        write("constraints.json",
                run("each_constraint", eachConstraint(), 3),
                run("constrained_filters", constrainedFilters(), 2, 4, 4),
                run("constrained_wrappers", constrainedWrappers(), 3, 4));
    }

    static void write(String name, String... cases) throws Exception {
        String text = "{\"cases\": [\n" + String.join(",\n", cases) + "\n]}\n";
        Files.writeString(new File(folder, name).toPath(), text);
    }

    /** Weights and biases differ in every setting, so that a mistaken role changes the result. */
    static NeuralNetConfiguration.Builder settings() {
        return new NeuralNetConfiguration.Builder().seed(1).dataType(DataType.DOUBLE)
                .activation(Activation.TANH).updater(new Adam(0.01)).biasUpdater(new Nesterovs(0.02, 0.8))
                .l2(0.03).l1Bias(0.02);
    }

    static Layer output() {
        return new OutputLayer.Builder(LossFunction.MSE).nOut(OUTPUTS).build();
    }

    static Layer pooling() {
        return new GlobalPoolingLayer.Builder(PoolingType.AVG).build();
    }

    static Model stack(NeuralNetConfiguration.Builder settings, InputType input, Layer... layers) {
        return new MultiLayerNetwork(settings.list(layers).setInputType(input).build());
    }

    static Model selfAttention() {
        return stack(settings(), InputType.recurrent(3, 4),
                new FrozenLayer(new SelfAttentionLayer.Builder().nIn(3).nOut(3).nHeads(1).headSize(2)
                        .projectInput(true).build()),
                new SelfAttentionLayer.Builder().nIn(3).nOut(3).nHeads(1).projectInput(false).build(),
                new SelfAttentionLayer.Builder().nOut(4).nHeads(2).projectInput(true).build(),
                new SelfAttentionLayer.Builder().nOut(2).nHeads(3).headSize(1).projectInput(true)
                        .updater(new AMSGrad(0.02)).weightDecay(0.1).build(),
                new FrozenLayerWithBackprop(new SelfAttentionLayer.Builder().nIn(2).nOut(2).nHeads(1)
                        .projectInput(true).build()),
                new IdentityLayer("identity"), pooling(), output());
    }

    static Model learnedAttention() {
        return stack(settings(), InputType.recurrent(4, 4),
                new LearnedSelfAttentionLayer.Builder().nOut(2).nHeads(3).headSize(2).nQueries(5)
                        .projectInput(true).updater(new AMSGrad(0.02)).weightDecay(0.1).build(),
                new LearnedSelfAttentionLayer.Builder().nIn(2).nOut(2).nHeads(1).nQueries(3)
                        .projectInput(false).build(),
                pooling(), output());
    }

    static Model recurrentAttention() {
        return stack(
                settings().gradientNormalization(GradientNormalization.ClipL2PerParamType)
                        .gradientNormalizationThreshold(0.1),
                InputType.recurrent(3, 4),
                new RecurrentAttentionLayer.Builder().nOut(4).nHeads(2).headSize(1)
                        .projectInput(true).hasBias(true).build(),
                new RecurrentAttentionLayer.Builder().nOut(2).nHeads(1)
                        .projectInput(true).hasBias(false).build(),
                new RecurrentAttentionLayer.Builder().nIn(2).nOut(2).nHeads(1)
                        .projectInput(false).hasBias(false).build(),
                new RecurrentAttentionLayer.Builder().nIn(2).nOut(2).nHeads(1)
                        .projectInput(false).hasBias(true).biasUpdater(new Adam(0.01)).build(),
                pooling(), output());
    }

    static AttentionVertex attention(int queries, int keys, int values, int heads, boolean projects) {
        return new AttentionVertex.Builder().nInQueries(queries).nInKeys(keys).nInValues(values)
                .nOut(values).nHeads(heads).projectInput(projects).weightInit(WeightInit.XAVIER).build();
    }

    static Model attentionVertex() {
        return new ComputationGraph(settings()
                .gradientNormalization(GradientNormalization.ClipL2PerLayer).gradientNormalizationThreshold(0.1)
                .graphBuilder().addInputs("in").setInputTypes(InputType.recurrent(3, 4))
                .addVertex("frozen", new FrozenVertex(attention(3, 3, 3, 1, true)), "in", "in", "in")
                .addLayer("keys", new SimpleRnn.Builder().nOut(2).build(), "in")
                .addLayer("values", new SelfAttentionLayer.Builder().nOut(4).nHeads(1).headSize(2)
                        .projectInput(true).build(), "in")
                .addVertex("two_heads", attention(3, 2, 4, 2, true), "frozen", "keys", "values")
                .addVertex("plain", attention(4, 4, 4, 1, false), "two_heads", "values", "values")
                .addLayer("pool", pooling(), "plain")
                .addLayer("out", output(), "pool").setOutputs("out").build());
    }

    static Model vertexNormalization() {
        var graph = settings().graphBuilder().addInputs("in").setInputTypes(InputType.recurrent(2, 4));
        List<String> names = new ArrayList<>();
        for (GradientNormalization normalization : GradientNormalization.values()) {
            AttentionVertex vertex = attention(2, 2, 2, 1, true);
            vertex.setGradientNormalization(normalization);
            vertex.setGradientNormalizationThreshold(0.001);
            graph.addVertex(normalization.name(), vertex, "in", "in", "in");
            names.add(normalization.name());
        }
        return new ComputationGraph(graph.addLayer("pool", pooling(), names.toArray(String[]::new))
                .addLayer("out", output(), "pool").setOutputs("out").build());
    }

    static Model locallyConnected1D() {
        return stack(settings(), InputType.recurrent(2, 9),
                new LocallyConnected1D.Builder().nOut(3).kernelSize(2).stride(2)
                        .convolutionMode(Same).hasBias(true).build(),
                new LocallyConnected1D.Builder().nOut(2).kernelSize(3).stride(1)
                        .convolutionMode(Truncate).hasBias(false).build(),
                pooling(), output());
    }

    static Model locallyConnected2D() {
        return stack(settings(), InputType.convolutional(5, 4, 2),
                new LocallyConnected2D.Builder().nOut(3).kernelSize(2, 1).stride(2, 2)
                        .convolutionMode(Same).hasBias(true).build(),
                new LocallyConnected2D.Builder().nOut(2).kernelSize(2, 2).stride(1, 1)
                        .convolutionMode(Truncate).hasBias(false).build(),
                output());
    }

    static Model capsules(boolean hasBias) {
        return stack(settings(), InputType.convolutional(3, 3, 2),
                new PrimaryCapsules.Builder(2, 2).kernelSize(2, 3).stride(1, 1).hasBias(hasBias).build(),
                new CapsuleLayer.Builder(2, 3, 2).hasBias(hasBias).build(),
                new CapsuleStrengthLayer.Builder().build(), output());
    }

    static DenseLayer.Builder dense() {
        return new DenseLayer.Builder().nOut(4);
    }

    static Model eachConstraint() {
        return stack(settings(), InputType.feedForward(3),
                dense().constrainWeights(new MaxNormConstraint(0.8, 1)).build(),
                dense().constrainWeights(new MinMaxNormConstraint(0.8, 1.0, 0)).build(),
                dense().constrainWeights(new UnitNormConstraint(0)).build(),
                dense().constrainAllParameters(new NonNegativeConstraint()).build(),
                dense().constrainWeights(new NonNegativeConstraint(), new UnitNormConstraint(1))
                        .constrainBias(new MaxNormConstraint(0.01, 1)).build(),
                dense().constrainBias(new MaxNormConstraint(0.01, 0)).build(),
                output());
    }

    static Model constrainedFilters() {
        return stack(settings(), InputType.convolutional(4, 4, 2),
                new ConvolutionLayer.Builder(2, 2).nOut(3).constrainWeights(new MaxNormConstraint(0.5, 1, 2, 3)).build(),
                new BatchNormalization.Builder().constrainAllParameters(new MaxNormConstraint(1.0, 1)).build(),
                new ConvolutionLayer.Builder(2, 2).nOut(2).constrainWeights(new UnitNormConstraint(0, 2)).build(),
                output());
    }

    static Model constrainedWrappers() {
        return stack(settings().constrainWeights(new MaxNormConstraint(0.3, 0)), InputType.recurrent(3, 4),
                new FrozenLayer(new SimpleRnn.Builder().nIn(3).nOut(3).build()),
                new LSTM.Builder().nOut(2).constrainRecurrent(new UnitNormConstraint(1)).build(),
                new Bidirectional(new SimpleRnn.Builder().nOut(2).build()),
                new FrozenLayerWithBackprop(new SimpleRnn.Builder().nIn(4).nOut(3).build()),
                new TimeDistributed(dense().build()),
                new LastTimeStep(new SimpleRnn.Builder().nOut(2).build()), output());
    }

    /** Five steps, a zip, four recorded steps, and another zip. The shape is one example's, if any. */
    static String run(String name, Model model, long... shape) throws Exception {
        model.init();
        Nd4j.getRandom().setSeed(1);
        for (int step = 0; step < 5; step++) {
            fit(model, shape, 4, step == 2);
        }
        ModelSerializer.writeModel(model, new File(folder, name + ".zip"), true);
        ObjectNode result = JSON.createObjectNode().put("name", name)
                .put("dtype", model.params().dataType().name()).put("iteration", 5).put("epoch", 1);
        ArrayNode params = result.putArray("params");
        ArrayNode blocks = result.putArray("blocks");
        for (UpdaterBlock block : updater(model).getUpdaterBlocks()) {
            ObjectNode entry = blocks.addObject()
                    .put("updater", block.getGradientUpdater().getConfig().getClass().getSimpleName());
            entry.putArray("params").add(block.getParamOffsetStart()).add(block.getParamOffsetEnd());
            entry.putArray("state").add(block.getUpdaterViewOffsetStart()).add(block.getUpdaterViewOffsetEnd());
        }

        ArrayNode steps = result.putArray("steps");
        model.setListeners(new BaseTrainingListener() {
            @Override
            public void onGradientCalculation(Model trained) { // before the updater writes over it
                steps.addObject().putPOJO("gradient_sum", flat(trained.getGradientsViewArray()).toDoubleVector());
            }
        });
        for (int batchSize : new int[] {4, 3, 5, 2}) {
            boolean endsEpoch = steps.size() == 1;
            fit(model, shape, batchSize, endsEpoch);
            ((ObjectNode) steps.get(steps.size() - 1)).put("batch_size", batchSize).put("ends_epoch", endsEpoch);
        }
        ModelSerializer.writeModel(model, new File(folder, name + "_after.zip"), true);

        // With each value set to its own index, the shaped views show where their elements lie.
        model.params().assign(Nd4j.arange(model.params().length()).reshape(model.params().shape()));
        model.paramTable().forEach((key, view) -> params.addObject().put("name", key)
                .putPOJO("shape", view.shape()).putPOJO("flat_index", flat(view).toIntVector()));
        return JSON.writeValueAsString(result);
    }

    static BaseMultiLayerUpdater<?> updater(Model model) {
        return model instanceof ComputationGraph graph
                ? graph.getUpdater() : (BaseMultiLayerUpdater<?>) ((MultiLayerNetwork) model).getUpdater();
    }

    static INDArray flat(INDArray array) {
        return array.dup('c').reshape(array.length());
    }

    static void fit(Model model, long[] shape, int batchSize, boolean endsEpoch) {
        if (shape.length == 0) {
            applyRandomGradient((MultiLayerNetwork) model, batchSize);
        } else {
            long[] batch = new long[shape.length + 1];
            batch[0] = batchSize;
            System.arraycopy(shape, 0, batch, 1, shape.length);
            ((NeuralNetwork) model).fit(new DataSet(
                    Nd4j.randn(DataType.DOUBLE, batch), Nd4j.randn(DataType.DOUBLE, batchSize, OUTPUTS)));
        }
        if (endsEpoch && model instanceof ComputationGraph graph) {
            graph.incrementEpochCount();
        } else if (endsEpoch) {
            ((MultiLayerNetwork) model).incrementEpochCount();
        }
    }

    /** What fit does after backpropagation, for a network that cannot get that far. */
    static void applyRandomGradient(MultiLayerNetwork network, int batchSize) {
        BaseMultiLayerUpdater<?> updater = updater(network);
        INDArray view = network.getGradientsViewArray();
        view.assign(Nd4j.randn(DataType.DOUBLE, view.shape()));
        network.getListeners().forEach(listener -> listener.onGradientCalculation(network));
        int iteration = network.getIterationCount();
        updater.update(new DefaultGradient(view), iteration, network.getEpochCount(), batchSize,
                LayerWorkspaceMgr.noWorkspaces());
        network.params().subi(view.reshape(network.params().shape()));
        network.setIterationCount(iteration + 1);
    }
}
